"""The fused step's kernels as LLVM compiles them for a CPU, against their twins."""

import ctypes
import gc
import math
import mmap
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import fields, replace
from functools import partial

import numpy as np
import pytest

from oar_plugins import Attention
from oar_plugins.delta_net import DeltaNet
from oar_plugins.dtypes import DTYPES
from oar_plugins.fused import Matmul, NormRows
from oar_plugins.fused import matmul as twins
from oar_runtime import ArtifactError
from oar_runtime.devices.openvino.fused import jit
from oar_runtime.devices.openvino.fused.launch import Launch, Workers
from oar_runtime.devices.openvino.fused.steps import FusedSteps
from oar_runtime.devices.openvino.fused.vectors import WIDTH
from oar_runtime.devices.openvino.paged_cache import PagedPool
from tests.support import fused_cases
from tests.support.commands import environment
from tests.support.delta_net_cases import WIDE, delta_net_cases, step_case
from tests.support.fused_cases import row_case
from tests.support.kernel_cases import TOLERANCE, UNUSED, attention_case, attention_layouts, causal

ACTIVATIONS = {"x", "residual", "operand", "summed", "normed", "output", "qkv", "mixed"}
AVX2 = ("haswell", "+avx2,+fma,+f16c")
ROW_CASES = fused_cases.matmul_cases() | fused_cases.norm_cases()
DELTA_CASES = {name: case for name, case in delta_net_cases().items() if type(case.plugin) is DeltaNet}


@pytest.fixture(autouse=True)
def unrounded_twins(monkeypatch):
    """A GPU rounds between the parts of a kernel, and a CPU does not."""
    monkeypatch.setattr(twins, "_rounded", lambda x, dtype: x)


def fenced(array):
    """A copy that ends where a page begins that cannot be read or written."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def given(case, wide=True):
    """The case's arrays, with the activations in float32 as the device has them."""
    table = "x" if getattr(case.plugin, "gathered", False) else None
    return {
        name: array.astype(np.float32) if wide and name in ACTIVATIONS - {table} else array
        for name, array in case.filled().items()
    }


def run(plugin, arrays, threads=2, rows=None):
    """What the arrays hold after the kernel."""
    pools = {}
    for name in {"keys", "values"} & set(arrays):
        pools[name] = pool = PagedPool(arrays[name].shape, arrays[name].dtype, 1)
        pool.blocks[:], pool[:] = np.nan, arrays[name]
    ours = {name: pools[name].blocks if name in pools else fenced(array) for name, array in arrays.items()}
    with closing(FusedSteps({}, None, threads)) as steps:
        steps.workers.bind(steps.launches(plugin, ours))(rows)
    return ours | {name: pool[:] for name, pool in pools.items()}


def assert_as_the_twin(case, wide=True):
    plugin, expected = case.plugin, given(case, wide)
    ours = run(plugin, expected)
    if isinstance(plugin, Attention):  # `MmaAttention`'s twin rounds the queries
        plugin = Attention(*(getattr(plugin, field.name) for field in fields(Attention)))
    with np.errstate(all="ignore"):
        plugin.twin(*expected.values())
    for name, theirs in expected.items():
        # A key that rounds the other way moves the output of attention.
        exact = theirs.dtype == np.float32 and expected.get("keys", theirs).dtype == np.float32
        tolerance = (
            TOLERANCE["fp32"] if exact else 1e-3 if theirs.dtype == np.float32 else TOLERANCE[plugin.dtype]
        )
        pair = (each.astype(np.float64) for each in (ours[name], theirs))
        np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=f"{plugin}: {name}")


@pytest.mark.parametrize("name", ROW_CASES)
def test_each_matmul_and_norm_matches_its_twin(name):
    assert_as_the_twin(ROW_CASES[name])


@pytest.mark.parametrize("name", ["sandwich norm, SwiGLU, int8", "a sigmoid gate in fp16", "a sandwich norm"])
def test_activations_may_lie_in_16_bit_buffers(name):
    assert_as_the_twin(ROW_CASES[name], wide=False)


@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_seeded_layers_match_the_twin(count):
    rng = np.random.default_rng(count)
    for _ in range(count):
        assert_as_the_twin(fused_cases.random_matmul_case(rng))


@pytest.mark.parametrize("name", attention_layouts())
def test_each_layout_of_attention_matches_the_twin(name):
    assert_as_the_twin(attention_case(*attention_layouts()[name]))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
)
def test_seeded_batches_of_lanes_and_branches_match_the_twin(seed):
    rng, rows = np.random.default_rng(seed), []
    for lane in range(rng.integers(1, 5)):
        shared = int(rng.integers(1, 600)) if lane and rng.random() < 0.5 else 0
        cached = int(rng.integers(shared, 1400)) if lane else 600
        start, parent = 1500 * lane + int(rng.integers(40)), rows[0][0] if shared else 0
        for slot in rng.permutation(rng.integers(1, 6)) + cached:
            rows.append((start - shared, slot, slot + 1, slot + 3, lane, shared, parent))
    kv_heads, group, size = (
        int(rng.choice(each)) for each in ([1, 2, 3, 16], range(1, 9), [16, 32, 64, 128])
    )
    flags = dict(zip(("normed", "norm_first"), map(bool, rng.integers(2, size=2)), strict=True))
    plugin = Attention(len(rows) + 1, "fp32", kv_heads * group, kv_heads, size, bool(seed % 2), 0.2, **flags)
    assert_as_the_twin(attention_case(plugin, rows + UNUSED, seed))


@pytest.mark.parametrize("name", DELTA_CASES)
def test_each_step_of_the_delta_net_matches_the_twin(name):
    assert_as_the_twin(DELTA_CASES[name])


def test_a_row_of_the_delta_net_has_the_same_bits_in_steps_of_any_size_and_after_refused_drafts():
    case = step_case(WIDE, (1, 39, 16, 3))
    arrays = whole = given(case)
    whole["mixed"] *= np.float32(1.001)  # so that the ring must round it
    expected, at = run(case.plugin, whole)["output"], 0
    for rows, accepted in ((1, 1), (4, 2), (1, 1), (9, 9), (3, 3)):
        arrays = arrays | {name: whole[name][at : at + rows].copy() for name in ("mixed", "rows", "output")}
        arrays["mixed"][accepted:] = np.nan
        arrays = run(replace(case.plugin, rows=rows), arrays)
        assert arrays["output"][:accepted].tobytes() == expected[at : at + accepted].tobytes()
        at += accepted
    assert np.isfinite(expected).all()


@pytest.mark.parametrize("name", ["a padded head, int8", "LayerNorm, bias and GELU", "sandwich norm, SwiGLU"])
def test_a_row_of_a_matmul_has_the_same_bits_for_any_rows_threads_and_processor(name, monkeypatch):
    plugin = replace(ROW_CASES[name].plugin, rows=64)
    whole = given(row_case(plugin))
    expected = run(plugin, whole)["output"][37].tobytes()
    for rows, place, threads in ((1, 0, 1), (4, 3, 3), (7, 6, 7), (16, 9, 2), (1, 0, 2)):
        arrays = whole | {name: np.full_like(whole[name][:rows], np.nan) for name in ACTIVATIONS & set(whole)}
        for name in ACTIVATIONS & set(whole):
            arrays[name][place] = whole[name][37]
        if threads == 2:
            monkeypatch.setattr(jit, "processor", lambda: AVX2)
        assert run(replace(plugin, rows=rows), arrays, threads)["output"][place].tobytes() == expected


# A second tile begins at slot 256, a second part at 512, and at 1,024 the two parts begin to grow.
@pytest.mark.parametrize("first", [250, 505, 1020])
def test_a_row_of_attention_has_the_same_bits_in_steps_of_any_size_and_on_any_processor(first, monkeypatch):
    plugin = Attention(16, "bf16", 16, 8, 32, False, 0.25)
    arrays = whole = given(attention_case(plugin, causal(first, 16)))
    expected, at = run(plugin, whole), 0
    monkeypatch.setattr(jit, "processor", lambda: AVX2)
    for rows in (1, 4, 1, 9, 1):
        arrays = arrays | {name: whole[name][at : at + rows] for name in ("qkv", "rows", "output")}
        arrays = run(replace(plugin, rows=rows), arrays, threads=rows)
        assert arrays["output"].tobytes() == expected["output"][at : at + rows].tobytes()
        at += rows


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_draft_that_is_not_finite_shows_in_its_own_row_and_in_none_before(poison):
    plugin = Attention(6, "bf16", 4, 2, 32, True, 0.2)
    arrays = given(attention_case(plugin, causal(125, 5) + UNUSED))
    clean = run(plugin, arrays)["output"]
    arrays["qkv"][2, -3] = arrays["qkv"][3, 128] = arrays["qkv"][5] = (
        poison  # a value, a key, and an unused row
    )
    output = run(plugin, arrays)["output"]
    assert output[:2].tobytes() == clean[:2].tobytes() and not output[5].any()
    assert not np.isfinite(output[2, 64:]).all() and np.isnan(output[3, :64]).any()


@pytest.mark.parametrize("name", ["sandwich norm, SwiGLU", "several rounds and a residual, int8"])
def test_rows_past_the_live_ones_are_left_alone(name):
    case = ROW_CASES[name]
    whole, part = (run(case.plugin, given(case), rows=rows)["output"] for rows in (None, 5))
    assert part[:5].tobytes() == whole[:5].tobytes() and (part[5:] == 77).all()


def test_an_index_outside_a_table_reads_nothing_outside_it():
    case = row_case(NormRows(3, "bf16", 72, gathered=True))
    arrays = given(case) | {"indices": np.array([-1, 50, 2**31 - 1], np.int32)}
    assert (run(case.plugin, arrays)["output"] == arrays["x"][-1]).all()


def test_an_array_that_is_too_small_is_refused():
    case = row_case(Matmul(1, "bf16", 16, 8, "bf16"))
    with pytest.raises(
        ArtifactError, match=r"matmul a weight of shape \(7, 16\), not \(8, 16\)\. Build it again"
    ):
        run(case.plugin, given(case) | {"weight": given(case)["weight"][:7]})


def pointwise(code, function, arrays, task, _):
    for at in code.range(0, arrays["x"].length, WIDTH):
        arrays["y"][at] = getattr(arrays["x"][at], function)() if function else arrays["x"][at]


def apply(function, x, dtype=np.float32):
    x = np.asarray(x, np.float32)
    arrays = dict(x=np.resize(x, WIDTH * len(x)), y=np.zeros(WIDTH * len(x), dtype))
    with closing(Workers(1)) as workers:
        workers.bind([Launch(pointwise, function, arrays, 1)])(None)
    return arrays["y"][: len(x)]


def test_exp_and_the_activations_are_as_exact_as_float32():
    x = np.random.default_rng(0).uniform(-87, 88, 20_000).astype(np.float32)
    np.testing.assert_array_max_ulp(apply("exp", x), np.exp(x.astype(float)).astype(np.float32), 2)
    np.testing.assert_array_equal(
        apply("exp", [0, -88, -np.inf, 89, np.inf, np.nan]), [1, 0, 0, np.inf, np.inf, np.nan]
    )
    np.testing.assert_array_equal(apply("sigmoid", [-np.inf, -1e30, 0, 1e30, np.nan]), [0, 0, 0.5, 1, np.nan])
    expected = [each * (1 + math.erf(each / math.sqrt(2))) / 2 for each in (x / 8).tolist()]
    np.testing.assert_allclose(apply("gelu", x / 8), expected, 3e-7, 5e-7)
    np.testing.assert_allclose(apply("softplus", x), np.logaddexp(x.astype(float), 0), 5e-7, 1e-37)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_store_rounds_as_numpy_does(dtype):
    """Every exponent, with ties, their neighbours, infinities and NaNs."""
    tails = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    x = (
        (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.array(tails, np.uint32))
        .ravel()
        .view(np.float32)
    )
    with np.errstate(all="ignore"):
        pair = (each.astype(np.float32) for each in (apply(None, x, DTYPES[dtype]), x.astype(DTYPES[dtype])))
        np.testing.assert_array_equal(*pair)


FRAGMENTED = """
import ctypes, mmap
from tests.runtime.devices.test_openvino_kernels import apply

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p

def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))

apply("exp", [0])
start = reserve(64 << 32)
while reserve(mmap.PAGESIZE) > start:  # fills every gap above it
    pass
for i in range(1, 64):
    libc.munmap(ctypes.c_void_p(start + (i << 32)), ctypes.c_size_t(mmap.PAGESIZE))
print(apply("sigmoid", [0])[0])
"""


def test_a_kernel_links_when_the_free_pages_lie_gigabytes_apart():
    finished = subprocess.run(
        [sys.executable, "-c", FRAGMENTED], env=environment(), capture_output=True, text=True
    )
    assert finished.stdout == "0.5\n", finished.stderr


def sum_of_all(code, _, arrays, task, rows):
    """Each task writes one vector, which depends on every task of the launch before."""
    (total,) = code.variables(1, 1.0)
    for at in code.range(0, arrays["x"].length, WIDTH):
        total[0] += arrays["x"][at] / 8.0
    arrays["y"][task * WIDTH] = total[0]


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_a_launch_begins_only_when_the_one_before_has_ended(threads):
    pair = np.zeros((2, 8 * WIDTH), np.float32)
    launches = [Launch(sum_of_all, None, dict(x=pair[i % 2], y=pair[1 - i % 2]), 1, 8) for i in range(2000)]
    with closing(Workers(threads)) as workers:
        step = workers.bind(launches)
        for count in range(1, 51):
            step(None)
            assert (pair[0] == 2000 * count).all()


@pytest.fixture
def interrupt_after():
    """Sets a timer that does what Ctrl-C does. A callback of the garbage collector would swallow its exception."""
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    gc.disable()
    yield partial(signal.setitimer, signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    gc.enable()


def test_an_interrupt_leaves_no_run_half_done_and_no_helper_stuck(interrupt_after):
    pair, rng = np.zeros((2, 8 * WIDTH), np.float32), np.random.default_rng(0)
    launches = [Launch(sum_of_all, None, dict(x=pair[i % 2], y=pair[1 - i % 2]), 1, 8) for i in range(20)]
    with closing(Workers(4)) as workers:
        step = workers.bind(launches)
        for _ in range(200):
            pair[:] = 0
            with pytest.raises(KeyboardInterrupt):
                interrupt_after(rng.uniform(2e-5, 3e-4))
                for _ in range(100_000):  # seconds of work, whose sums float32 holds exactly
                    step(None)
            assert pair[0, 0] % 20 == 0 and (pair[0] == pair[0, 0]).all()
