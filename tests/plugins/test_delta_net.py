"""The delta net's twins against transformers' layer. test_kernels.py holds the kernels to the twins."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from oar_plugins import nvrtc
from oar_plugins.delta_net import DeltaNet, DeltaNetPrepare, DeltaNetScan
from oar_plugins.plugin import ANY
from tests.support import kernel_cases
from tests.support.delta_net_cases import PUBLISHED, SMALL, UNUSED, step_case, timed_cases
from tests.support.oracle import assert_close

CHUNK, SEATS = 48, 3


class Net:
    """One random layer of transformers', and our state for it. `run` takes a Case and gives its arrays."""

    def __init__(self, sizes, run=kernel_cases.Case.by_twin):
        _, key_heads, heads, size, taps = sizes
        config = Qwen3_5TextConfig(
            hidden_size=24,
            linear_num_key_heads=key_heads,
            linear_num_value_heads=heads,
            linear_key_head_dim=size,
            linear_value_head_dim=size,
            linear_conv_kernel_dim=taps,
        )
        torch.manual_seed(0)
        self.layer = layer = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
        layer.out_proj = torch.nn.Identity()
        layer.A_log.copy_(torch.linspace(-6, 3, heads))
        layer.dt_bias.uniform_(-1, 1)
        layer.norm.weight.uniform_(0.5, 1.5)
        self.sizes, self.run = sizes, run
        self.arrays = dict(taps=layer.conv1d.weight.numpy().T, norm=layer.norm.weight.numpy())
        self.arrays["rates"] = np.stack([layer.A_log.numpy(), layer.dt_bias.numpy()])
        for param in DeltaNet(1, *sizes, 1e-6).params:
            if param.shape[0] == ANY:  # as a lane's last user may have left them
                self.arrays[param.name] = np.full(
                    (SEATS, *param.shape[1:]), 7 if param.name == "marks" else np.nan
                )

    def mixed(self, x):
        parts = (getattr(self.layer, f"in_proj_{part}") for part in ("qkv", "z", "b", "a"))
        return torch.cat([part(x) for part in parts], -1).numpy()

    def call(self, plugin, **given):
        self.arrays |= self.run(kernel_cases.Case(plugin, self.arrays | given))

    def prefill(self, x, seat, past):
        mixed = np.pad(self.mixed(x), [(0, CHUNK - len(x)), (0, 0)], constant_values=np.nan)
        place = dict(state=kernel_cases.state(seat=seat), past=[past], last=[len(x) - 1])
        self.call(DeltaNetPrepare(CHUNK, *self.sizes), mixed=mixed, **place)
        self.call(DeltaNetScan(CHUNK, *self.sizes))
        answers = torch.tensor(self.arrays["output"][: len(x)])
        return self.layer.norm(answers, self.layer.in_proj_z(x).reshape(answers.shape)).flatten(1).numpy()

    def step(self, x, rows):
        self.call(DeltaNet(len(rows), *self.sizes, 1e-6), mixed=self.mixed(x), rows=rows)
        return self.arrays["output"]

    def expected(self, x):
        return self.layer(x[None])[0].numpy()


@pytest.mark.parametrize("sizes", [SMALL, ("fp32", 4, 4, 128, 4), ("fp32", 1, 4, 64, 2)])
def test_chunks_of_any_length_continue_one_another(sizes):
    net, x, edges = Net(sizes), torch.randn(110, 24), [0, 1, 3, 51, 72, 110]
    ours = [net.prefill(x[start:end], 1, start) for start, end in pairwise(edges)]
    assert_close(np.concatenate(ours), net.expected(x), 1e-5)
    assert np.isnan(net.arrays["matrices"][[0, 2]]).all()


@pytest.mark.parametrize("where", ["twin", "kernel"])
def test_lanes_drop_any_number_of_drafts(request, where):
    gpu = request.getfixturevalue("gpu") if where == "kernel" else None
    net, rng = Net(SMALL, lambda case: case.on(gpu) if gpu else case.by_twin()), np.random.default_rng(0)
    texts = [torch.randn(length, 24) for length in (1, 19, 40)]
    for seat, text in enumerate(texts):
        net.prefill(text, seat, 0)
    for counts in [
        (16, 0, 0),
        (0, 16, 0),
        (1, 1, 1),
        (0, 0, 0),
        *rng.integers(0, 6, (8, 3)),
        (0, 0, 16),
        (1, 1, 1),
    ]:
        slots = [(seat, len(texts[seat]) + i) for seat, count in enumerate(counts) for i in range(count)]
        x = torch.randn(16, 24)
        ours = net.step(
            x, [(0, slot, slot + 1, slot, seat, 0, 0) for seat, slot in slots] + UNUSED * (16 - len(slots))
        )
        assert not ours[len(slots) :].any()
        for seat, (end, count) in enumerate(zip(np.cumsum(counts), counts, strict=True)):
            if count:
                whole = torch.cat([texts[seat], x[end - count : end]])
                assert_close(ours[end - count : end], net.expected(whole)[-count:], 2e-5)
                texts[seat] = whole if (seat, count) == (0, 16) else whole[: len(whole) - rng.integers(count)]


def test_unused_rows_change_nothing_and_a_step_can_be_repeated():
    idle = step_case(SMALL, unused=4)
    for name in ("ring", "matrices", "marks", "journal"):
        np.testing.assert_array_equal(idle.by_twin()[name], idle.arrays[name])
    case = step_case(SMALL, (0, 30, 5, 3))
    once = case.by_twin()
    np.testing.assert_equal(kernel_cases.Case(case.plugin, once).by_twin(), once)


def test_a_draft_that_is_not_finite_does_not_reach_the_rows_before_it(gpu):
    case = step_case(SMALL, (0, 30, 5, 3))
    case.arrays["mixed"][3] = np.nan
    for output in (case.by_twin()["output"], case.on(gpu)["output"]):
        assert np.isfinite(output).all(1).tolist() == [True, True, True, False, False]


def test_the_matrix_moves_in_128_bit_pieces_and_prefill_spreads_over_a_gpu():
    plugin = DeltaNet(1, *PUBLISHED, 1e-6)
    ptx = nvrtc.compile_kernel(plugin.source(), 89).ptx
    assert ptx.count(b"st.global.v4") >= 128 * 128 // plugin.threads // 4
    assert np.prod(DeltaNetScan(1024, *PUBLISHED).grid) == 128


@pytest.mark.slow
def test_the_published_sizes_match_the_twins(gpu):
    for case in timed_cases().values():
        case.check(gpu)


@pytest.mark.parametrize(
    "sizes", [(17, 2, 4, 32, 4), (1, 2, 4, 48, 4), (1, 3, 4, 32, 4), (1, 2, 2, 32, 4), (1, 2, 4, 32, 6)]
)
def test_it_states_its_limits(sizes):
    with pytest.raises(ValueError, match=r"delta[ _]net takes"):
        DeltaNet(sizes[0], "bf16", *sizes[1:], 1e-6)
