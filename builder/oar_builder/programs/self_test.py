"""The `self_test` program: one float32 matmul, which the `cuda` device checks against NumPy at load.

TensorRT-RTX chooses such a matmul's kernel on the GPU, so no build log tells whether it has one, or how exact.
"""

import numpy as np

from oar_runtime.artifact.program import SELF_TEST

from ..graph.blueprint import Blueprint
from ..graph.weight import Weight
from ..nn import Linear

ROWS, WIDTH = 16, 64  # with fewer rows, TensorRT would write a loop in place of a GEMM


def define_self_test(blueprint: Blueprint) -> None:
    """Adds the program to an artifact that has float32 matmuls. It is quantised as that artifact's head is."""
    nodes = (node for engine in blueprint.engines.values() for node in engine.network.nodes)
    if not any(node["op"] in ("matmul", "convolution") and node["dtype"] == "fp32" for node in nodes):
        return
    values = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
    linear = Linear(Weight(f"{SELF_TEST}.weight", values.shape, lambda: values, "fp32"))
    for name in ("input", "output"):
        blueprint.storage.declare(f"{SELF_TEST}.{name}", "fp32", ROWS, WIDTH)
    with blueprint.program(SELF_TEST) as program:
        program.write(linear(program.read(f"{SELF_TEST}.input")), f"{SELF_TEST}.output")
