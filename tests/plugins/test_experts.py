"""The expert kernels' twins against transformers, and the kernels at their published size."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.unlimited_ocr.modeling_unlimited_ocr import UnlimitedOcrTextExperts

from oar_plugins import nvrtc
from oar_plugins.experts import ExpertsDown, ExpertsUp
from tests.support.expert_cases import PUBLISHED, SMALL, awkward_scores, pair
from tests.support.kernel_cases import Case
from tests.support.oracle import assert_close


@torch.no_grad()
def test_the_twins_give_transformers_experts():
    up, down = pair(16, "fp32", poison=False)
    given = {name: torch.tensor(values) for name, values in (up.filled() | down.filled()).items()}
    sizes = dict(num_experts=12, hidden_size=64, moe_intermediate_size=24, hidden_act="silu")
    theirs = UnlimitedOcrTextExperts(SimpleNamespace(**sizes, _experts_implementation="eager"))
    theirs.gate_up_proj[:] = torch.cat([given[name].reshape(12, 24, 64) for name in ("gate", "up")], 1)
    theirs.down_proj[:] = given["down"].reshape(64, 12, 24).transpose(0, 1)
    shares, chosen = given["scores"].softmax(-1).topk(3)
    shares = torch.cat([shares, torch.ones(16, 2)], 1)
    chosen = torch.cat([chosen, torch.tensor([[10, 11]] * 16)], 1)
    assert up.by_twin()["chosen"].tolist() == chosen.tolist()
    assert_close(down.by_twin()["output"], theirs(given["x"], chosen, shares).numpy(), 1e-6)


def test_ties_go_to_the_lowest_expert_and_nan_shows():
    up, down = pair(6, "fp32", scores=awkward_scores())
    chosen, output = up.by_twin()["chosen"][:, :3].tolist(), down.by_twin()["output"]
    assert (chosen[0], chosen[1], chosen[3], chosen[4][0]) == ([0, 1, 2], [2, 5, 7], [0, 1, 2], 6)
    assert np.isfinite(output[:4]).all() and np.isnan(output[4:]).all()


def test_a_row_reads_only_its_own_experts_and_ignores_the_other_rows(gpu):
    alone, together = pair(1, "fp32"), pair(16, "fp32", poison=False)
    assert np.isnan(alone[0].arrays["gate"]).mean() == pytest.approx(7 / 12)
    assert all(np.isfinite(array).all() for array in (alone[0].on(gpu)["hidden"], alone[1].on(gpu)["output"]))
    for one, many, result in zip(alone, together, ("hidden", "output"), strict=True):
        last = {name: many.arrays[name][-1:] for name in ("x", "scores", "chosen", "hidden")}
        assert (
            Case(one.plugin, many.arrays | last).on(gpu)[result].tobytes()
            == many.on(gpu)[result][-1:].tobytes()
        )


@pytest.mark.parametrize("kernel", [ExpertsUp, ExpertsDown])
@pytest.mark.parametrize("quantized", [False, True])
def test_the_published_size_fills_a_large_gpu_with_wide_loads_and_no_spill(kernel, quantized):
    plugin = kernel(1, "bf16", quantized, **PUBLISHED)
    compiled = nvrtc.compile_kernel(plugin.source(), 89)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", compiled.log)) == {"0"}
    assert b"ld.global.nc.v4" in compiled.ptx and np.prod(plugin.grid) >= 4 * 132


@pytest.mark.slow
def test_the_published_size_matches_the_twins(gpu):
    for case in pair(1, "bf16", **PUBLISHED):
        case.check(gpu)


@pytest.mark.parametrize("sizes", [dict(inner=20), dict(width=60), dict(top_k=11), dict(routed=257)])
def test_they_state_their_limits(sizes):
    with pytest.raises(ValueError, match="experts take"):
        ExpertsUp(1, "fp32", False, **SMALL | sizes)
