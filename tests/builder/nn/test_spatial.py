"""Each layer is compiled by TensorRT, read back, computed in NumPy and compared with PyTorch."""

import pytest
import torch
from torch.nn import functional

from oar_builder.checkpoint import Checkpoint
from oar_builder.errors import BuildError
from oar_builder.graph.blueprint import Blueprint
from oar_builder.nn.spatial import Convolution, grid_sample, max_pool, to_rows, upsample
from oar_builder.trt.backend import Backend
from oar_runtime.artifact.network import Network
from oar_runtime.devices.cpu import spatial
from oar_runtime.devices.cpu.interpreter import Interpreter
from tests.support.checkpoints import write_checkpoint


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute(function, *inputs):
    backend = Backend("rtx", (89,))
    with backend.building():
        blueprint = Blueprint(backend, "fp32")
        for i, x in enumerate(inputs):
            blueprint.storage.declare(str(i), "fp32", *x.shape)
        with blueprint.program("test") as program:
            result = function(*(program.read(str(i)) for i in range(len(inputs))))
            blueprint.storage.declare("result", result.dtype, *result.shape)
            program.write(result, "result")
        (engine,) = blueprint.engines.values()
        backend.compile(engine.segment.network, {}, "test")
    interpreter = Interpreter(Network.from_bytes(engine.network.to_bytes()))
    return interpreter([inputs[int(view.buffer)].numpy() for view in engine.segment.inputs])[0]


def check(ours, expected, *inputs):
    torch.testing.assert_close(torch.tensor(compute(ours, *inputs)), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "stride", "groups", "outputs"),
    [
        (1, 1, 1, 5),
        (2, 1, 1, 5),
        (3, 1, 1, 5),
        (3, 2, 1, 5),
        (5, 1, 6, 6),
        (3, 2, 6, 6),
        (3, 1, 2, 4),
        (3, 1, 6, 12),
    ],
)
def test_convolution(size, stride, groups, outputs, monkeypatch):
    monkeypatch.setattr(spatial, "PATCH_VALUES", 2500)  # several blocks of rows, the last one short
    x, kernel, bias = noise(2, 6, 13, 10), noise(outputs, 6 // groups, size, size), noise(outputs)
    padded = functional.pad(x, [(size - 1) // 2, size // 2] * 2)
    expected = functional.conv2d(padded, kernel, bias, stride, groups=groups)
    check(Convolution(kernel.numpy(), bias.numpy(), stride, groups), expected, x)


def test_a_batch_norm_folds_into_its_convolution(tmp_path):
    shapes = {f"norm.{part}": (5,) for part in ("running_mean", "running_var", "weight", "bias")}
    shapes |= {"conv.weight": (5, 6, 3, 3), "conv.bias": (5,)}
    values = {name: noise(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    values["norm.running_var"].abs_()
    write_checkpoint(tmp_path, {"config.json": {}}, shapes, "fp32", lambda name, _: values[name].numpy())
    checkpoint = Checkpoint(tmp_path, ["config.json"])
    folded = Convolution.load(checkpoint, "conv", 6, 5, 3, bias=True).with_batch_norm(checkpoint, "norm", 0.1)

    x, (*statistics, kernel, bias) = noise(1, 6, 7, 9), values.values()
    check(
        folded, functional.batch_norm(functional.conv2d(x, kernel, bias, padding=1), *statistics, eps=0.1), x
    )


def test_parallel_convolutions_add_up_to_one():
    x, wide, narrow = noise(1, 6, 7, 9), (noise(5, 6, 3, 3), noise(5)), (noise(5, 6, 1, 1), noise(5, seed=1))
    expected = functional.conv2d(x, *wide, padding=1) + functional.conv2d(x, *narrow)
    first, second = (Convolution(kernel.numpy(), bias.numpy()) for kernel, bias in (wide, narrow))
    check(first.plus(second), expected, x)


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (3, 2)])
def test_max_pool(size, stride):
    x = noise(2, 3, 7, 10) - 2  # mostly negative, so that padding with zeros would show
    padded = functional.pad(x, [(size - 1) // 2, size // 2] * 2, value=-torch.inf)
    check(lambda x: max_pool(x, size, stride), functional.max_pool2d(padded, size, stride), x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (1, 2, 1, 3)])
def test_upsample(mode, shape):
    x = noise(*shape)
    expected = functional.interpolate(x, scale_factor=2, mode=mode)
    check(lambda x: upsample(x, bilinear=mode == "bilinear"), expected, x)


def test_grid_sample_inside_on_and_beyond_the_edges():
    x, grid = noise(3, 4, 5, 9), noise(3, 20, 6, 2)
    grid[0, 0] = torch.tensor([[-1, -1], [1, 1], [0, 1], [0, 0], [1e6, 0], [0, -1e6]])
    check(grid_sample, functional.grid_sample(x, grid, align_corners=False), x, grid)


def test_to_rows():
    x = noise(1, 4, 5, 9)
    check(to_rows, x[0].flatten(1).T, x)


def test_softmax_does_not_overflow():
    x = noise(3, 4, 9) + 200
    check(lambda x: x.softmax(), x.softmax(-1), x)


def test_top_k():
    x = noise(3, 50)
    values, indices = x.topk(7)
    check(lambda x: x.top_k(7)[0], values, x)
    check(lambda x: x.top_k(7)[1], indices.int(), x)


def test_relu_sigmoid_and_minimum():
    x = noise(3, 50)
    check(lambda x: x.relu() + x.sigmoid().minimum(0.6), x.relu() + x.sigmoid().clamp(max=0.6), x)


def test_a_setting_that_numpy_would_ignore_fails_the_build():
    def aligned(x, grid):
        return x.layer("add_grid_sample", x, grid, align_corners=True)

    with pytest.raises(BuildError, match="align_corners"):
        compute(aligned, noise(1, 2, 3, 3), noise(1, 2, 2, 2))
