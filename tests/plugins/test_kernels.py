"""The real .cu sources: through NVRTC for every GPU, and on the host against their twins."""

import re
import subprocess
from functools import cache

import numpy as np
import pytest

from oar_plugins import PLUGINS, Attention, from_description, nvrtc
from oar_plugins.plugin import MAX_SHARED_BYTES
from oar_runtime import DeviceError
from tests.sim.host import host_kernel
from tests.support import kernel_cases
from tests.support.kernels import GROUPS


@cache
def cases(group):
    return GROUPS[group]()


def distinct_plugins(group):
    return {case.plugin.source(): case.plugin for case in cases(group).values()}.values()


def test_every_kernel_has_cases():
    assert {plugin.name for group in GROUPS for plugin in distinct_plugins(group)} == set(PLUGINS)


@pytest.mark.parametrize("sizes", ["first", pytest.param("every", marks=pytest.mark.slow)])
@pytest.mark.parametrize("group", GROUPS)
def test_compiles_for_every_gpu_with_no_spill_or_warning(group, sizes):
    assert nvrtc.ARCHITECTURES == (80, 86, 89, 90, 120)
    plugins = list(distinct_plugins(group))
    for plugin in plugins if sizes == "every" else {each.name: each for each in plugins[::-1]}.values():
        for architecture in nvrtc.ARCHITECTURES:
            log = nvrtc.compile_kernel(plugin.source(), architecture).log
            static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
            assert static + plugin.shared_bytes <= MAX_SHARED_BYTES, plugin
            assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, (
                plugin,
                architecture,
                log,
            )
            assert "warning" not in log


@pytest.mark.parametrize("group", GROUPS)
def test_every_atomic_in_shared_memory_is_a_native_one(group):
    """Those on 64 bits or on floats become compare-and-swap loops."""
    for plugin in {each.name: each for each in list(distinct_plugins(group))[::-1]}.values():
        ptx = nvrtc.compile_kernel(plugin.source(), 89).ptx.decode()
        assert set(re.findall(r"(?:atom|red)\.shared\S*\.(\w+)", ptx)) <= {"u32", "s32", "b32"}, plugin


@pytest.mark.parametrize("group", GROUPS)
def test_declarations_match_the_sources(group):
    for plugin in distinct_plugins(group):
        source = subprocess.check_output(["g++", "-E", "-P", "-xc++", "-"], input=plugin.source(), text=True)
        signature = re.search(rf"\) {plugin.name}\((.*?)\) {{", source, re.S)[1]
        signature = signature.removesuffix(",\n    int row_count")
        declared = [(part.split()[-1], part.split()[0] == "const") for part in signature.split(",")]
        assert declared == [(param.name, param.role == "in") for param in plugin.params]
        reads = [param.role == "in" for param in plugin.params]
        assert reads == sorted(reads, reverse=True)  # the order that TensorRT's ahead-of-time plugins impose
        assert host_kernel(plugin.source(), plugin.name).host_pointers() == len(declared)
        assert from_description(plugin.describe()) == plugin


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("group", GROUPS)
def test_matches_its_twin(gpu, cuda, group, backwards):
    cuda.backwards = backwards
    for case in cases(group).values():
        case.check(gpu)


@pytest.mark.parametrize("backwards", [False, True])
def test_seeded_inputs_match_the_twins(gpu, cuda, backwards):
    cuda.backwards, rng = backwards, np.random.default_rng(10 + backwards)
    for _ in range(60):
        for case in (kernel_cases.random_mask_case(rng), *kernel_cases.random_step_cases(rng)):
            case.check(gpu)
    for seed in range(25):
        rows = kernel_cases.causal(
            int(rng.integers(0, 700)), int(rng.integers(1, 9)), start=int(rng.integers(9))
        )
        plugin = Attention(len(rows), "fp32", 4, 2, 32, True, 32**-0.5)
        kernel_cases.attention_case(plugin, rng.permutation(rows), seed).check(gpu)


def test_attention_uses_128_bit_loads_and_fills_a_large_gpu():
    plugin = cases("attention")["long"].plugin
    assert b"ld.global.v4" in nvrtc.compile_kernel(plugin.source(), 89).ptx
    assert np.prod(plugin.grid) >= 2 * 132


@pytest.mark.parametrize("sizes", [(65, 4, 2, 32), (1, 4, 2, 72), (1, 5, 2, 32), (1, 16, 1, 32)])
def test_attention_states_its_limits(sizes):
    with pytest.raises(ValueError, match="attention takes"):
        Attention(sizes[0], "bf16", *sizes[1:], True, 1.0)


def test_the_host_run_notices_a_missing_barrier(gpu, cuda):
    case = cases("attention")["smallest heads"]
    broken = case.plugin.source().replace(
        "__syncthreads();\n  for (int i = threadIdx.x", "for (int i = threadIdx.x"
    )
    assert broken != case.plugin.source()
    with pytest.raises(AssertionError):
        case.check(gpu, broken)


def test_the_host_run_notices_a_read_past_the_end(gpu, cuda):
    case = cases("argmax")["59392 tokens"]
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        case.check(gpu, case.plugin.source().replace("token < VOCAB ?", "token <= VOCAB ?"))
    assert "out of bounds" in cuda.faults.pop()
