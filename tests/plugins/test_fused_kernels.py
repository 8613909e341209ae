"""What the kernels of the fused step promise beyond matching their twins, and the shim that runs them here."""

import re
from contextlib import closing
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest

from oar_plugins import nvrtc
from oar_plugins.dtypes import DTYPES
from oar_plugins.fused import Matmul, MmaAttention, NormRows
from oar_runtime import DeviceError
from oar_runtime.devices.cuda.driver import Gpu, find_gpu
from tests.sim import host
from tests.support import fused_cases
from tests.support.fused_cases import RMS, SANDWICH, row_case
from tests.support.kernel_cases import UNUSED, Case, attention_case, causal

# Each function gives the offset that the shim, or CuTe, assigns to element i of a lane's fragment.
LAYOUTS = """
#include <cute/tensor.hpp>
using namespace cute;
template <class Traits> int fragment(int operand, int lane, int i) {
  return operand == 0 ? typename Traits::ALayout{}(lane, i) : operand == 1 ? typename Traits::BLayout{}(lane, i)
                                                                            : typename Traits::CLayout{}(lane, i);
}
template <class Traits> int bit(bool source, int lane, int i) {
  return source ? typename Traits::SrcLayout{}(lane, 16 * i) : typename Traits::DstLayout{}(lane, 16 * i);
}
extern "C" int mma_offset(int half, int operand, int lane, int i) {
  return half ? fragment<MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>>(operand, lane, i)
              : fragment<MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>>(operand, lane, i);
}
extern "C" int ldmatrix_bit(int transposed, int source, int lane, int i) {
  return transposed ? bit<Copy_Traits<SM75_U16x8_LDSM_T>>(source, lane, i)
                    : bit<Copy_Traits<SM75_U32x4_LDSM_N>>(source, lane, i);
}
"""
INSTRUCTIONS = """
extern "C" void instructions(const unsigned (*a)[4], const unsigned (*b)[2], const uint4* rows, float (*c)[2][4],
                             unsigned (*loaded)[2][4]) {
  const int lane = threadIdx.x;
  mma_bf16(c[lane][0], a[lane], b[lane][0], b[lane][1]);
  mma_f16(c[lane][1], a[32 + lane], b[32 + lane][0], b[32 + lane][1]);
  ldmatrix(loaded[lane][0], rows + lane);
  ldmatrix_transposed(loaded[lane][1], rows + lane);
}
"""


def test_the_shims_instructions_follow_cutes_fragment_layouts():
    folders = {
        "nvidia-cutlass": "cutlass_library/source/include",
        "nvidia-cuda-runtime": "nvidia/cu13/include",
        "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
    }
    includes = [f"-I{Path(distribution(name).locate_file(folder))}" for name, folder in folders.items()]
    cute, rng = host.compile_library(LAYOUTS, "-w", *includes), np.random.default_rng(0)

    def table(function, *leading, size):
        return np.array([[function(*leading, lane, i) for i in range(size)] for lane in range(32)])

    # CuTe numbers A as (m, k), B as (n, k) and C as (m, n), with the first index fastest.
    a, b, c = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((16, 16), (8, 16), (16, 8)))
    types = [DTYPES["bf16"], DTYPES["fp16"]]

    def fragments(matrix, operand, half):
        return matrix.ravel("F")[table(cute.mma_offset, half, operand, size=matrix.size // 32)]

    operands = [
        np.stack([fragments(matrix, operand, half).astype(types[half]).view(np.uint16) for half in (0, 1)])
        for operand, matrix in enumerate((a, b))
    ]
    sums = np.stack([fragments(c, 2, half) for half in (0, 1)], 1)
    rows, loaded = rng.permutation(256).astype(np.uint16).reshape(32, 8), np.zeros((32, 2, 8), np.uint16)
    addresses = [array.ctypes.data for array in (*operands, rows, sums, loaded)]
    host.launch(host.host_kernel(INSTRUCTIONS, "instructions"), addresses, (1, 1, 1), 32, False)

    for second in (0, 1):
        np.testing.assert_array_equal(sums[:, second], fragments(a @ b.T + c, 2, second))
        source, target = (table(cute.ldmatrix_bit, second, side, size=8) // 16 for side in (1, 0))
        by_offset = np.zeros(256, np.uint16)
        by_offset[source] = rows
        np.testing.assert_array_equal(loaded[:, second], by_offset[target])


@pytest.mark.parametrize("count", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_seeded_layers_match_the_twin(gpu, count):
    """A normed value that lies halfway between two 16-bit ones may round either way, which a later sum exposes.

    So the twin also runs with the norm's scale moved by half a millionth each way.
    """
    rng = np.random.default_rng(count)
    for _ in range(count):
        case = fused_cases.random_matmul_case(rng)
        nudges = (-1e-6, 1e-6) if case.plugin.post_normed else ()
        case.check(gpu, alike=[replace(case.plugin, epsilon=case.plugin.epsilon + each) for each in nudges])


@pytest.mark.parametrize("name", ["a padded head, int8", "LayerNorm, bias and GELU", "sandwich norm, SwiGLU"])
def test_a_row_of_a_product_has_the_same_bits_among_any_others(gpu, name):
    plugin = fused_cases.matmul_cases()[name].plugin
    whole = row_case(replace(plugin, rows=64))
    by_row = {param.name for param in whole.plugin.params if param.name in ("x", "residual", "operand")}
    expected = whole.on(gpu)["output"]
    for rows, place in ((1, 0), (4, 3), (16, 9), (16, 0)):
        arrays = {key: np.full_like(whole.arrays[key][:rows], np.nan) for key in by_row}
        for key, array in arrays.items():
            array[place] = whole.arrays[key][37]
        output = Case(replace(plugin, rows=rows), whole.arrays | arrays).on(gpu)["output"]
        assert output[place].tobytes() == expected[37].tobytes()


def attend(gpu, steps, first, source=None):
    """The outputs and the cache after the same 64 tokens have been fed in steps of the given sizes."""
    plugin = MmaAttention(64, "bf16", 32, 16, 16, False, 0.25)
    whole = attention_case(plugin, causal(first, 64))
    arrays, outputs, at = dict(whole.arrays), [], 0
    for rows in steps:
        arrays |= {name: whole.arrays[name][at : at + rows] for name in ("qkv", "rows")}
        after = Case(replace(plugin, rows=rows), arrays).on(gpu, source and source(plugin.source()))
        arrays |= {name: after[name] for name in ("keys", "values")}
        outputs.append(after["output"])
        at += rows
    return np.concatenate(outputs).tobytes(), arrays["keys"].tobytes(), arrays["values"].tobytes()


# A new tile begins at slot 128. At 1,024 the first of the 8 parts begins its second tile.
@pytest.mark.parametrize("first", [94, 1002])
def test_a_row_of_attention_has_the_same_bits_in_steps_of_any_size(gpu, first):
    assert attend(gpu, [64], first) == attend(gpu, [1, 16, 4, 1, 1, 16, 4, 4, 1, 16], first)


def test_rounding_that_depends_on_the_row_count_would_be_noticed(gpu):
    one, other = (attend(gpu, steps, 94, fused_cases.rounded_by_row_count)[0] for steps in ([64], [4] * 16))
    assert one != other
    np.testing.assert_allclose(
        *(np.frombuffer(x, DTYPES["bf16"]).astype(float) for x in (one, other)), atol=4e-3
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_draft_that_is_not_finite_spoils_no_row_before_it(gpu, poison):
    case = attention_case(MmaAttention(6, "bf16", 4, 2, 32, True, 0.2), causal(125, 5) + UNUSED)
    clean = case.on(gpu)["output"]
    case.arrays["qkv"][2, -3] = case.arrays["qkv"][5] = poison
    output = case.on(gpu)["output"]
    assert output[:2].tobytes() == clean[:2].tobytes() and not output[5].any()
    assert np.isnan(output[2:5, -3].astype(np.float32)).all()


@pytest.mark.parametrize(
    "name",
    [
        "a padded head of several tiles a block",
        "sandwich norm, SwiGLU, int8",
        "several tiles in a part, and several parts in a block",
        "long and short lanes",
    ],
)
def test_a_persistent_kernel_fills_any_gpu_and_gives_the_same_bits(cuda, name):
    case, results = (fused_cases.matmul_cases() | fused_cases.mma_attention_cases())[name], set()
    for count in (1, 5, 132):
        cuda.gpu.multiprocessors = count
        with closing(Gpu(find_gpu(0))) as gpu, gpu.active():
            results.add(case.on(gpu)["output"].tobytes())
        assert cuda.grids[case.plugin.name] == (1, count, 1)
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_int8_code_is_widened_exactly(gpu, dtype):
    codes = np.arange(-128, 128).reshape(8, 32)
    plugin = Matmul(8, dtype, 8, 32, "fp32", quantized=True)
    case = Case(plugin, dict(x=np.eye(8), weight=codes, scales=np.ones(32)))
    np.testing.assert_array_equal(case.on(gpu)["output"], codes)


@pytest.mark.parametrize("norms", [RMS, SANDWICH, RMS | dict(centered=True, norm_offset=1.0)])
def test_a_norm_has_the_same_bits_in_a_launch_of_its_own(gpu, norms):
    joined = row_case(Matmul(3, "bf16", 2560, 8, "bf16", keeps_normed=True, **norms))
    apart = Case(NormRows(3, "bf16", 2560, **norms), joined.arrays)
    assert joined.on(gpu)["normed"].tobytes() == apart.on(gpu)["output"].tobytes()


@pytest.mark.parametrize("kv_heads", range(1, 33))
def test_attention_fits_the_workspace_of_an_older_artifact_so_that_it_can_be_rebuilt(kv_heads):
    released_parts = min(32, max(8, 128 // kv_heads))
    assert MmaAttention(1, "bf16", kv_heads, kv_heads, 64, True, 0.1).parts <= released_parts


def test_the_instructions_are_the_intended_ones():
    product = Matmul(1, "bf16", 1536, 4096, "bf16", **SANDWICH)
    ptx = {
        (plugin.name, sm): nvrtc.compile_kernel(plugin.source(), sm).ptx.decode()
        for plugin in (product, MmaAttention(1, "bf16", 16, 8, 128, True, 128**-0.5))
        for sm in (89, 90)
    }
    for (_, sm), text in ptx.items():
        assert "mma.sync.aligned.m16n8k16" in text and ("griddepcontrol.wait" in text) == (sm == 90)
        assert not re.search(r"\b(add|mul)\.f32", text)  # only these may be contracted later, unevenly
    for name in ("matmul", "mma_attention"):
        before, after = ptx[name, 90].split("griddepcontrol.wait", 1)
        assert "launch_dependents" in before and "cp.async.cg" in before and "L2::evict_first" in before
        assert "st.global" not in before and "ld.global.nc" not in after
        assert "cvt.rn.bf16x2" in after


@pytest.mark.parametrize(
    ("name", "wait"),
    [("several rounds and a residual", "<STAGES - 1>"), ("a verify step across two tiles", "<1>")],
)
def test_the_host_run_notices_a_copy_that_is_not_waited_for(gpu, name, wait):
    case = (fused_cases.matmul_cases() | fused_cases.mma_attention_cases())[name]
    with pytest.raises(AssertionError):
        case.check(gpu, case.plugin.source().replace(f"cp_async_wait{wait}();", ""))


def test_every_thread_of_an_overlapping_launch_must_wait(cuda):
    cuda.gpu.architecture = 90
    gpu = Gpu(find_gpu(0))
    with gpu.active():
        cases = [fused_cases.mma_attention_cases()["idle"], fused_cases.matmul_cases()["the smallest"]]
        for case in (*cases, last := fused_cases.norm_cases()["the middle of a concatenation"]):
            case.check(gpu)
        assert cuda.calls["cuLaunchKernelEx"] == 6
        with pytest.raises(DeviceError):
            last.check(gpu, last.plugin.source().replace("  wait_for_previous_kernel();", ""))
    gpu.close()
    assert "never waited" in cuda.faults.pop()


@pytest.mark.parametrize(
    ("declare", "limit"),
    [
        (lambda: Matmul(65, "bf16", 8, 8, "bf16"), "1 to 64 rows"),
        (lambda: Matmul(1, "fp32", 8, 8, "fp32"), "bf16 or fp16"),
        (lambda: Matmul(1, "bf16", 12, 8, "bf16"), "8 divides"),
        (lambda: Matmul(1, "bf16", 8, 6, "bf16", quantized=True), "4 divides"),
        (lambda: Matmul(1, "bf16", 4096, 8, "bf16", normed=True), "up to 2592"),
        (lambda: NormRows(1, "bf16", 8, added=True, **SANDWICH), "before the norm or after"),
        (lambda: Matmul(1, "bf16", 8, 8, "bf16", gated=True, biased=True), "no bias"),
        (lambda: NormRows(1, "bf16", 8200), "up to 8192"),
        (lambda: MmaAttention(1, "fp32", 4, 2, 32, True, 1.0), "bf16 or fp16"),
        (lambda: MmaAttention(1, "bf16", 8, 1, 256, True, 1.0), "1024 query channels"),
    ],
)
def test_limits_are_stated(declare, limit):
    with pytest.raises(ValueError, match=limit):
        declare()
