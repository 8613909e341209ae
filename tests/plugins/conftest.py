import pytest

from oar_runtime.devices.cuda.driver import Gpu, find_gpu


@pytest.fixture
def gpu(cuda):
    gpu = Gpu(find_gpu(0))
    with gpu.active():
        yield gpu
    gpu.close()
