"""Replaying a read-back network and reading it back again changes nothing."""

import pytest

from oar_builder.errors import BuildError
from oar_builder.graph.blueprint import Blueprint
from oar_builder.graph.tensor import attention
from oar_builder.trt.backend import Backend
from oar_builder.trt.readback import READERS, read_back
from oar_builder.trt.replay import WRITERS, replay
from oar_runtime.artifact import Artifact
from tests.support.families import FAMILIES
from tests.support.packs import reader_with_detector

OPS = {op for op, _, _ in READERS.values()}


def replayed_ops(artifact):
    backend, ops = Backend("rtx", (89,)), set()
    with backend.building():
        for name in artifact.manifest.engines:
            network = artifact.network(name)
            assert read_back(replay(backend, network)).digest() == name
            ops |= {node["op"] for node in network.nodes}
    return ops


def test_every_op_that_is_read_back_is_replayed_to_the_same_digest(artifact, checkpoint):
    reader = Artifact.open(reader_with_detector(artifact, checkpoint))
    assert set(WRITERS) == OPS
    quantized = Artifact.open(artifact("glm-ocr", quantize="int8"))
    assert replayed_ops(quantized) | replayed_ops(reader.layout) == OPS | {"input"}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("additive", [False, True])
def test_attention_keeps_its_mask(dtype, additive):
    backend = Backend("rtx", (89,))
    with backend.building():
        blueprint = Blueprint(backend, dtype)
        for name, shape in dict(x=(16, 2, 32), y=(16, 2, 32), scores=(1, 1, 16, 16)).items():
            blueprint.storage.declare(name, dtype, *shape)
        with blueprint.program("test") as program:
            x, scores = program.read("x"), program.read("scores")
            program.write(attention(x, x, x, mask=scores if additive else scores > 0), "y")
        ((name, engine),) = blueprint.engines.items()
        network = read_back(replay(backend, engine.network))
    (node,) = (node for node in network.nodes if node["op"] == "attention")
    assert [network.nodes[source]["dtype"] for source in node["inputs"][3:]] == [
        dtype if additive else "bool"
    ]
    assert network.digest() == name


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if f.quick else pytest.mark.slow) for name, f in FAMILIES.items()]
)
def test_each_familys_networks_are_replayed_to_the_same_digest(artifact, family):
    assert {"attention", "matmul"} <= replayed_ops(Artifact.open(artifact(family)))


def test_an_op_from_a_later_release_is_named(artifact):
    built, backend = Artifact.open(artifact("glm-ocr")), Backend("rtx", (89,))
    network = built.network(next(iter(built.manifest.engines)))
    network.nodes[-1]["op"] = "fourier"
    with backend.building(), pytest.raises(BuildError, match=r"fourier.*Upgrade"):
        replay(backend, network)
