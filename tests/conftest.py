import gc
import hashlib
import os
import shutil

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["OAR_STRICT_BUILD"] = "1"  # any warning from TensorRT fails a build

import pytest
from filelock import FileLock
from hypothesis import settings

from oar_builder.build import Settings, build
from oar_runtime.devices.cuda import kernel_choice
from tests import sim
from tests.sim.driver import SimulatedGpu
from tests.support.compile_once import compiling_once
from tests.support.families import FAMILIES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMALL = dict(dtype="fp32", max_context=1024, max_image_tokens=400, prefill_chunk=16, target=("sm89",))


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.name != "test_every_stage_passes_on_a_host_with_no_tensorrt")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of pytest-xdist's workers, so that each artifact is built once."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def no_gpu(shared_folder):
    """Tests never touch a real GPU or the user's cache. The simulated driver starts with no GPU."""
    os.environ["OAR_HOME"] = str(shared_folder / "home")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    kernel_choice.KEYS, kernel_choice.REPEATS = 130, 1  # the simulated GPU is slow, and its clock exact
    return sim.install()


@pytest.fixture
def cuda(no_gpu):
    """Plugs in a simulated GPU. The test must leave nothing allocated, and break none of CUDA's rules."""
    no_gpu.reset(SimulatedGpu())
    yield no_gpu
    if no_gpu.leaks():
        gc.collect()
    faults, leaks = no_gpu.faults, no_gpu.leaks()
    no_gpu.reset(None)
    assert not faults, "\n".join(faults)
    assert not leaks


@pytest.fixture(params=["cpu", "cuda", pytest.param("openvino", marks=pytest.mark.slow)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture(scope="session")
def checkpoint(shared_folder):
    """checkpoint(family) is a small random one. checkpoint(name, write) has `write(folder)` make it."""

    def get(name, write=None):
        folder = shared_folder / f"checkpoint-{name}"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                shutil.move((write or FAMILIES[name].write)(folder.with_name(f"new-{folder.name}")), folder)
        return folder

    return get


@pytest.fixture
def compile_once(shared_folder):
    """For tests of what happens around the compilers."""
    with compiling_once(shared_folder / "compiled"):
        yield


@pytest.fixture(scope="session")
def artifact(shared_folder, checkpoint):
    """artifact(name, **flags) builds checkpoint(name), in fp32 with small limits unless the flags differ."""

    def get(name, write=None, **flags):
        own = (
            {"recipe": FAMILIES[name].recipe, **FAMILIES[name].flags}
            if name in FAMILIES
            else {"recipe": None}
        )
        flags = SMALL | own | flags
        folder = (
            shared_folder / f"{name}-{hashlib.sha256(repr(sorted(flags.items())).encode()).hexdigest()[:8]}"
        )
        if not folder.exists():
            with compiling_once(shared_folder / "compiled"):
                build(Settings(str(checkpoint(name, write)), output=folder, **flags))
        return folder

    return get
