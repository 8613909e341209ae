"""Seeded inputs for the kernels of the fused step."""

from dataclasses import asdict

import numpy as np

from oar_plugins.fused import Matmul, MmaAttention, NormRows
from oar_plugins.plugin import ANY

from .kernel_cases import UNUSED, Case, attention_case, attention_layouts, causal

RMS = dict(normed=True, epsilon=1e-5)
SANDWICH = dict(post_normed=True, **RMS)
TABLE_ROWS = 50


def row_case(plugin, seed=0):
    """For a `Matmul` or a `NormRows`, with results of about unit size."""
    rng, arrays = np.random.default_rng(seed), {}
    for param in plugin.params:
        shape = tuple(TABLE_ROWS if size == ANY else size for size in param.shape)
        if param.dtype == "int8":
            values = rng.integers(-127, 128, shape)
        elif param.name == "indices":
            values = rng.integers(0, TABLE_ROWS, shape)
        elif param.name == "scales":
            values = rng.uniform(0.5, 1, shape) / 73 / np.sqrt(plugin.inputs)
        elif param.name in ("weight", "up_weight"):
            values = rng.standard_normal(shape, np.float32) / np.sqrt(plugin.inputs)
        elif param.name.endswith("norm_weight"):
            values = rng.uniform(0.5, 1.5, shape) - plugin.norm_offset
        else:
            values = rng.standard_normal(shape) + 0.25
        arrays[param.name] = values
    return Case(plugin, arrays)


def matmul_cases():
    def layer(rows, inputs, outputs, dtype="bf16", out=None, **more):
        return Matmul(rows, dtype, inputs, outputs, out or dtype, **more)

    int8 = dict(quantized=True)
    plugins = {
        "sandwich norm, SwiGLU": layer(16, 1536, 48, gated=True, **SANDWICH),
        "sandwich norm, SwiGLU, int8": layer(4, 1536, 80, gated=True, **SANDWICH, **int8),
        "several rounds and a residual": layer(9, 4608, 24, added=True),
        "several rounds and a residual, int8": layer(16, 2056, 36, added=True, **int8),
        "the smallest": layer(1, 8, 1),
        "a padded head of several tiles a block": layer(
            1, 72, 4211, out="fp32", padding=13, keeps_normed=True, **RMS
        ),
        "a padded head, int8": layer(
            33, 72, 347, out="fp32", padding=5, keeps_normed=True, **SANDWICH, **int8
        ),
        "the widest norm": layer(16, 2560, 32, norm_offset=1.0, **RMS, **int8),
        "the widest sandwich norm": layer(3, 2560, 16, **SANDWICH),
        "LayerNorm, bias and GELU": layer(64, 104, 72, centered=True, biased=True, gelu=True, **RMS),
        "tiles of 32 channels, int8 in fp16": layer(2, 72, 3088, "fp16", **int8),
        "tiles of 32 channels that 16 does not divide": layer(1, 8, 3075, padding=1, **int8),
        "a sigmoid gate in fp16": layer(8, 72, 128, "fp16", sigmoid_gate=True),
        "bias and residual in fp16, int8": layer(17, 104, 72, "fp16", biased=True, added=True, **int8),
    }
    return {name: row_case(plugin) for name, plugin in plugins.items()}


def random_matmul_case(rng):
    def either():
        return bool(rng.integers(2))

    normed, quantized, activation = either(), either(), rng.choice(["", "gated", "gelu", "sigmoid_gate"])
    flags = {name: normed and either() for name in ("post_normed", "centered", "keeps_normed")}
    flags |= dict(biased=activation != "gated" and either(), added=activation != "sigmoid_gate" and either())
    flags |= {str(activation): True} if activation else {}
    rows, inputs, outputs = (int(n) for n in rng.integers(1, [65, 300, 100]))
    dtype, padding = str(rng.choice(["bf16", "fp16"])), -outputs % 4
    sizes = (rows, dtype, 8 * inputs, outputs, dtype, padding, quantized)
    return row_case(Matmul(*sizes, normed=normed, epsilon=1e-5, **flags), int(rng.integers(2**31)))


def norm_cases():
    plugins = {
        "an embedding": NormRows(16, "bf16", 1536, gathered=True),
        "a scaled embedding and a LayerNorm": NormRows(3, "fp16", 72, True, 8.5, centered=True, **RMS),
        "the right half of a concatenation": NormRows(4, "bf16", 72, gathered=True, before=72, **RMS),
        "the middle of a concatenation": NormRows(2, "bf16", 8, before=16, after=8),
        "a sandwich norm": NormRows(16, "bf16", 1536, **SANDWICH),
        "the widest, with a residual": NormRows(2, "bf16", 8192, norm_offset=1.0, added=True, **RMS),
    }
    return {name: row_case(plugin) for name, plugin in plugins.items()}


def on_tensor_cores(plugin, rows):
    dtype = "bf16" if plugin.dtype == "fp32" else plugin.dtype
    lanes = len({row[4] if len(row) > 4 else row[0] for row in rows if row[2]})
    return MmaAttention(**asdict(plugin) | {"dtype": dtype}, lanes=max(lanes, 1))


def mma_attention_cases():
    """Every layout of the other kernel, and those that only tiles of rows and keys make special."""
    layouts = attention_layouts()
    cases = {name: attention_case(on_tensor_cores(*layout), layout[1]) for name, layout in layouts.items()}

    def add(name, rows, *sizes, lanes=1):
        cases[name] = attention_case(MmaAttention(len(rows), "bf16", *sizes, False, 0.1, lanes=lanes), rows)

    blocks = [(0, slot, first + 32, slot) for first in (72, 40) for slot in range(first, first + 32)]
    add("two blocks of denoising", blocks, 4, 2, 32)
    add("a verify step across two tiles", causal(120, 16), 16, 8, 128)
    add("several tiles in a part, and several parts in a block", causal(2170, 9), 4, 2, 16)
    add("the most columns", causal(20, 16), 8, 1, 128)
    add("the most channels", causal(20, 16), 4, 1, 256)
    add("long and short lanes", causal(60, 17) + causal(5, 2, start=90) + UNUSED * 13, 7, 1, 64, lanes=16)
    return cases


def rounded_by_row_count(source):
    """An attention kernel that is right, but scales its weights another way when a step has many rows."""
    rescaled = "if (row_count > 4) for (auto& pair : softmax.peaks) pair[0] = pair[1] = 20.5f;"
    return source.replace("softmax.reset();\n#pragma", f"softmax.reset(); {rescaled}\n#pragma")


def timed_cases():
    """GLM-OCR's layer and head, at one row and at 16, whose norms are launches of their own."""
    cases = {}
    for rows in (1, 16):
        for quantized in (False, True):
            for name, inputs, outputs, more in (
                ("qkv", 1536, 4096, SANDWICH),
                ("out", 2048, 1536, {}),
                ("gate and up", 1536, 4608, dict(gated=True, **SANDWICH)),
                ("down", 4608, 1536, {}),
            ):
                more = more if rows == 1 else {"gated": "gated" in more}
                plugin = Matmul(rows, "bf16", inputs, outputs, "bf16", quantized=quantized, **more)
                cases[f"{name}, {rows} rows{', int8' * quantized}"] = row_case(plugin)
    return cases


GROUPS = {"matmul": matmul_cases, "norm": norm_cases, "mma attention": mma_attention_cases}
