"""The lowering of the attention kernel to PagedAttention, against the kernel's twin."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from oar_plugins import Attention
from oar_plugins.dtypes import DTYPES
from oar_plugins.fused import MmaAttention
from oar_runtime.artifact.program import LaunchKernel, View
from oar_runtime.devices.openvino import attention, library
from oar_runtime.devices.openvino.library import TYPES, as_array, as_tensor, op, ov
from oar_runtime.devices.openvino.paged_cache import PagedPool
from tests.support.kernel_cases import TOLERANCE, UNUSED, Case, attention_case, attention_layouts


def assert_as_the_twin(plugin, rows):
    case = attention_case(plugin, rows)
    twin = (
        MmaAttention(**asdict(plugin)) if plugin.dtype == "bf16" else plugin
    )  # which rounds the queries too
    arrays, expected, kind = case.filled(), Case(twin, case.arrays).by_twin(), TYPES[plugin.dtype]
    pools = [PagedPool(arrays[name].shape, DTYPES[plugin.dtype], 16) for name in ("keys", "values")]
    for pool, name in zip(pools, ("keys", "values"), strict=True):
        pool.blocks[:] = np.nan
        pool[:] = arrays[name]

    shapes = [[-1, arrays["qkv"].shape[1]], *[attention.cache_shape(plugin.kv_heads, plugin.head_dim)] * 2]
    qkv, *caches = inputs = [op.parameter(ov.PartialShape(shape), kind) for shape in shapes]
    norms = op.constant(arrays["norms"].astype(np.float32)) if plugin.normed else None
    parameters = attention.parameters(plugin)
    model = ov.Model([attention.lower(plugin, parameters, qkv, norms, caches)], [*inputs, *parameters])
    config = {"INFERENCE_PRECISION_HINT": "dynamic", "KV_CACHE_PRECISION": kind}
    request = library.core().compile_model(model, "CPU", config).create_infer_request()

    launch = LaunchKernel.of(plugin, tuple(View(param.name, 0, 1) for param in plugin.params))
    metadata, tables = attention.Step(launch, lambda view: arrays[view.buffer], pools).prepare()
    given = [arrays["qkv"], *(pool.blocks for pool in pools), *metadata]
    tensors = dict(enumerate(map(as_tensor, given)))
    request.set_input_tensors(tensors)
    library.infer(request)
    tables.copy_back()

    _, slot, visible, _, lane, *_ = arrays["rows"].T
    first_new = np.array([slot[(lane == each) & (visible > 0)].min(initial=2**30) for each in lane])
    read = visible > first_new  # the other rows only fill the cache
    pairs = [(as_array(request.get_output_tensor(0))[read], expected["output"][read])]
    for ours, theirs in [*pairs, (pools[0][:], expected["keys"]), (pools[1][:], expected["values"])]:
        tolerance, known = TOLERANCE[plugin.dtype], ~np.isnan(theirs)  # OpenVINO zeroes the end of a block
        np.testing.assert_allclose(
            ours[known].astype(float), theirs[known].astype(float), tolerance, tolerance
        )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", attention_layouts())
def test_every_layout_of_the_kernel(name, dtype):
    if dtype == "bf16" and not library.has_bf16():
        pytest.skip("this processor has no bf16")
    plugin, rows = attention_layouts()[name]
    if dtype == "bf16":  # OpenVINO rounds the scores, so they must stay small
        plugin = replace(plugin, norm_offset=0.0)
    assert_as_the_twin(replace(plugin, dtype=dtype), rows)


@pytest.mark.parametrize("seed", range(24))
def test_seeded_batches_of_lanes_branches_and_blocks(seed):
    rng, rows = np.random.default_rng(seed), []
    for lane in range(rng.integers(1, 6)):
        base, count = 256 * lane + int(rng.choice([0, 0, 0, 5])), int(rng.choice([1, 1, 2, 4, 9]))
        shared = int(rng.integers(1, 100)) if lane and rng.random() < 0.4 else 0
        cached, whole = int(rng.integers(shared, shared + 100)) if lane else 100, rng.random() < 0.3
        parent = rows[0][0] if shared else 0
        for slot in rng.permutation(count) + cached:
            visible = cached + count if whole else slot + 1
            rows.append((base - shared, slot, visible, slot + 3, lane, shared, parent))
    sizes = [(4, 2, 16), (4, 2, 32), (9, 3, 64), (2, 2, 128)][seed % 4]
    assert_as_the_twin(Attention(len(rows) + 1, "fp32", *sizes, bool(seed % 3), 0.2), rows + UNUSED)
