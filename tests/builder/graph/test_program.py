"""Cutting, sharing and the checks on a recipe, with the real TensorRT builder."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from oar_builder.artifact.compile import compile_engine, finish_programs
from oar_builder.errors import BuildError
from oar_builder.graph import tensor
from oar_builder.graph.blueprint import Blueprint
from oar_builder.graph.weight import Weight
from oar_builder.nn import Linear
from oar_builder.nn.tower import Tower, define_vision
from oar_builder.trt.backend import Backend
from oar_plugins import Argmax
from oar_runtime.artifact import Artifact
from oar_runtime.artifact.network import Network
from oar_runtime.artifact.program import LaunchKernel, RunEngine, Spec, views
from oar_runtime.devices.cpu import matmul
from oar_runtime.devices.cpu.interpreter import Interpreter


@pytest.fixture
def blueprint():
    backend = Backend("rtx", [89])
    with backend.building():
        yield Blueprint(backend, "fp32")


def computed(blueprint, function, *arrays, rounding=False):
    for i, array in enumerate(arrays):
        blueprint.storage.declare(f"x{i}", "fp32", *array.shape)
    with blueprint.program("test") as program:
        result = function(*(program.read(f"x{i}") for i in range(len(arrays))))
        blueprint.storage.declare("y", result.dtype, *result.shape)
        program.write(result, "y")
    (step,) = blueprint.programs["test"]
    network = Network.from_bytes(blueprint.engines[step.engine].network.to_bytes())
    return Interpreter(network, rounding=rounding)([arrays[int(view.buffer[1])] for view in step.inputs])[0]


X = np.random.default_rng(0).standard_normal((6, 40), np.float32) * 3
F = torch.nn.functional


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.gelu(), F.gelu),
        (lambda x: x.gelu(tanh=True), lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: x.silu(), F.silu),
        (lambda x: ((x * x).mean() + 1).rsqrt(), lambda x: ((x * x).mean(-1, keepdim=True) + 1).rsqrt()),
        (
            lambda x: x.reshape(0, 5, -1).permute(2, 0, 1).narrow(-1, 1, 3),
            lambda x: x.view(6, 5, 8).permute(2, 0, 1)[..., 1:4],
        ),
        (lambda x: x.where(x > 1, -2), lambda x: x.where(x > 1, -2)),
        (lambda x: x.matmul(x, transposed=True) / 40, lambda x: x @ x.T / 40),
        (
            lambda x: (y := x + 1).reshape(6, 40) * (y + 1),
            lambda x: (x + 1) * (x + 2),
        ),  # y is not overwritten
    ],
)
def test_the_read_back_network_is_torchs(blueprint, ours, theirs):
    given = X.copy()
    np.testing.assert_allclose(
        computed(blueprint, ours, given), theirs(torch.tensor(X)), rtol=1e-5, atol=2e-6
    )
    np.testing.assert_array_equal(given, X)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_runs_in_blocks(blueprint, causal, monkeypatch):
    monkeypatch.setattr(matmul, "SCORES_PER_BLOCK", 200)
    rng = np.random.default_rng(1)
    arrays = [
        rng.standard_normal((2, rows, heads, 16), np.float32) for rows, heads in ((23, 4), (37, 2), (37, 2))
    ]
    ours = computed(blueprint, lambda *qkv: tensor.attention(*qkv, causal=causal), *arrays)
    mask = torch.ones(23, 37, dtype=torch.bool).tril(14 if causal else 37)
    heads_first = (torch.tensor(array).transpose(1, 2) for array in arrays)
    theirs = F.scaled_dot_product_attention(*heads_first, mask, scale=1, enable_gqa=True)
    np.testing.assert_allclose(ours, theirs.transpose(1, 2), atol=1e-5)


def test_attention_memory_does_not_grow_with_the_square():
    import tracemalloc

    x = np.zeros((1, 1, 12000, 8), np.float32)
    tracemalloc.start()
    matmul.attention({"causal": False}, x, x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # all the scores would be 576 MB


def test_rounding_follows_the_declared_types(blueprint):
    ours = computed(blueprint, lambda x: (x.cast("bf16") * 0.3).cast("fp32"), X, rounding=True)
    np.testing.assert_array_equal(ours, (torch.tensor(X).bfloat16() * torch.tensor(0.3).bfloat16()).float())


def test_a_plugin_call_cuts_the_network_and_equal_pieces_share_an_engine(blueprint):
    blueprint.storage.declare("x", "fp32", 1, 8)
    blueprint.storage.declare("y", "fp32", 1, 8)
    with blueprint.program("test") as program:
        x = program.read("x")
        for i in range(5):
            x = x.matmul(Weight(f"w{i}", (8, 8), None), transposed=True)
            program.call(Argmax(1, 8), x)
        program.write(x, "y")
    steps = blueprint.programs["test"]
    assert [type(step) for step in steps] == [RunEngine, LaunchKernel] * 5
    assert len({step.engine for step in steps[:-2:2]}) == 1
    assert blueprint.weight_bytes["test"] == 5 * 8 * 8 * 4
    assert sum(name.startswith("temporary.fp32.1x8") for name in blueprint.storage.buffers) == 2


def test_a_mistake_is_reported_at_the_operation_that_made_it(blueprint):
    with pytest.raises(BuildError, match=r"add_matrix_multiply for fp32\[6, 40\]"):
        computed(blueprint, lambda x: x.matmul(x), X)


def test_a_kernel_refuses_the_wrong_shape(blueprint):
    with pytest.raises(BuildError, match=r"argmax kernel takes logits as fp32\[6, 41\]"):
        computed(blueprint, lambda x: x.program.call(Argmax(6, 41), x), X)


def compile_with_a_warning(blueprint):
    def with_an_unused_input(x, unused):
        x.program.handle(unused)
        return x + 1

    computed(blueprint, with_an_unused_input, X, X)
    (engine,) = blueprint.engines.values()
    return [blueprint.backend.compile(engine.segment.network, {}, "test") for _ in range(2)]


def test_a_tensorrt_warning_fails_a_strict_build(blueprint):
    with pytest.raises(BuildError, match=r"TensorRT objected.*(?i:unused)"):
        compile_with_a_warning(blueprint)


def test_a_users_build_shows_a_warning_once_and_goes_on_but_stops_at_an_error(monkeypatch, caplog):
    monkeypatch.delenv("OAR_STRICT_BUILD")
    backend = Backend("rtx", [89])
    with backend.building():
        assert all(plan.data for plan in compile_with_a_warning(Blueprint(backend, "fp32")))
        assert len(caplog.messages) == len(set(caplog.messages)) and "unused" in caplog.text.lower()
        with pytest.raises(BuildError, match="add_matrix_multiply"):
            computed(Blueprint(backend, "fp32"), lambda x: x.matmul(x), X)


@pytest.mark.parametrize(("quantize", "item_bytes"), [(None, 2), ("int8", 4)])
def test_a_copied_weight_is_counted_and_padding_avoids_the_copy(blueprint, quantize, item_bytes):
    blueprint = Blueprint(blueprint.backend, "bf16", quantize)
    blueprint.storage.declare("x", "bf16", 16, 256)
    blueprint.storage.declare("y", "fp32", 16, 1001)
    head = Linear(Weight("head", (1001, 256), None))
    with blueprint.program("as stored") as program:
        x = program.read("x")
        program.write(head(x.cast("fp32") if quantize else x).cast("fp32"), "y")
    with blueprint.program("padded") as program:
        program.write(head.logits(program.read("x")), "y")
    engines = {
        name: asdict(compile_engine(blueprint.backend, engine).log)
        for name, engine in blueprint.engines.items()
    }
    stored, padded = finish_programs(blueprint, engines, blueprint.storage.weights).values()
    assert (stored.copied_bytes, padded.copied_bytes) == (2 * 1001 * 256 * item_bytes, 0)
    assert stored.weight_bytes == blueprint.weight_bytes["as stored"] + stored.copied_bytes


class Doubling(Tower):
    rows_per_item = 2

    def __init__(self):
        self.inputs = {"pixels": Spec("uint8", (16,))}

    def __call__(self, pixels):
        return pixels.cast("fp32").reshape(-1, 8)


def test_a_tower_that_breaks_its_contract_is_refused_by_name(blueprint):
    with pytest.raises(BuildError, match=r"Doubling makes rows of width 8.*decoder's width is 12"):
        define_vision(blueprint, Doubling(), 12, 64)
    tower, fresh = Doubling(), Blueprint(blueprint.backend, "fp32")
    tower.rows_per_item = 4
    with pytest.raises(BuildError, match=r"Doubling declares.*makes 32"):
        define_vision(fresh, tower, 8, 64)


def test_layers_share_one_plan_and_tensorrt_fuses_it(artifact):
    manifest = Artifact.open(artifact("glm-ocr", dtype="bf16")).manifest
    decode = [step.engine for step in manifest.programs["decode"].steps if isinstance(step, RunEngine)]
    assert len(decode) == 4 and decode[1] == decode[2] and len(set(decode)) == 3
    for program, layers in (("vision", 2), ("prefill", 3)):
        kernels = manifest.engines[manifest.programs[program].steps[0].engine]["kernels"]
        assert sum("mha" in kernel for kernel in kernels) == layers
        assert not {"Resh", "Tran", "Move"} & set(kernels)  # no kernel only moves a weight


def test_a_decode_step_names_each_weight_once_and_copies_nothing(artifact):
    built = Artifact.open(artifact("glm-ocr"))
    steps = built.manifest.programs["decode"].steps
    names = [view.buffer for step in steps for view in views(step) if view.buffer in built.weights]
    matrices = [name for name in names if not name.startswith("rotary")]
    assert len(matrices) == len(set(matrices)) == 3 + 3 * 9
    assert {type(step) for step in steps} == {RunEngine, LaunchKernel}
