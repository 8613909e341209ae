"""8-bit weights. A GPU widens them inside each matmul; here that is done once, when they are first used."""

from dataclasses import replace

import numpy as np

from oar_plugins.dtypes import DTYPES

from ...artifact import Artifact
from ...artifact.network import Network, Node
from ...artifact.program import RunEngine


def dequantize(node: Node, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Codes times scales, stored a channel at a time as other weights are, on which our matmuls are fastest."""
    shape = [-1 if axis == node["axis"] else 1 for axis in range(codes.ndim)]
    values = np.asfortranarray(codes).astype(np.float32)
    values *= scales.astype(np.float32).reshape(shape)
    return values


def with_float_weights(
    artifact: Artifact, engine: str, arrays: dict[str, np.ndarray], *, rounding: bool
) -> Network:
    """The engine's network, made to take floats where it took codes. Those floats are put in `arrays`."""
    network, programs = artifact.network(engine), artifact.manifest.programs.values()
    steps = [step for program in programs for step in program.steps if isinstance(step, RunEngine)]
    nodes = list(network.nodes)
    for index, node in enumerate(network.nodes):
        if node["op"] != "dequantize":
            continue
        for step in (step for step in steps if step.engine == engine):
            codes, scales = (step.inputs[source].buffer for source in node["inputs"])
            if codes not in arrays:
                values = dequantize(node, artifact.weights[codes].map(), artifact.weights[scales].map())
                arrays[codes] = (
                    values.astype(DTYPES[node["dtype"]]).astype(np.float32) if rounding else values
                )
        source = node["inputs"][0]
        nodes[source] = nodes[source] | {"dtype": "fp32"}
        nodes[index] = {"op": "cast", "inputs": [source], "dtype": "fp32", "shape": node["shape"]}
    return replace(network, nodes=nodes)
