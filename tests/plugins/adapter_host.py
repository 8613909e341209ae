"""Drives the IPluginV3 adapter as TensorRT would, in a process of its own: one TensorRT to a process."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_lean as trt

from oar_plugins import PLUGINS, tensorrt
from oar_plugins.dtypes import TENSORRT_NAMES
from oar_runtime.devices.cuda.driver import Gpu, find_gpu
from tests.sim.driver import Driver, SimulatedGpu
from tests.support.kernel_cases import TOLERANCE
from tests.support.kernels import GROUPS


def describe(dtype, shape):
    desc = trt.PluginTensorDesc()
    desc.type, desc.dims = getattr(trt.DataType, TENSORRT_NAMES[dtype]), trt.Dims(shape)
    return desc


def check_build(layer, inputs, outputs):
    trt.TensorFormat = SimpleNamespace(LINEAR="linear")  # the lean runtime has no builder, and no formats

    def offered(desc, form="linear"):
        return SimpleNamespace(desc=SimpleNamespace(type=desc.type, format=form), max=desc.dims)

    dynamic = [offered(desc) for desc in inputs + outputs]
    assert isinstance(layer, trt.IPluginV3) and layer.num_outputs == len(outputs)
    assert layer.get_output_data_types([desc.type for desc in inputs]) == [desc.type for desc in outputs]
    assert all(layer.supports_format_combination(i, dynamic, len(inputs)) for i in range(len(dynamic)))
    for unfit in (offered(describe("int64", (1,))), offered(inputs[0], "vectorised")):
        assert not layer.supports_format_combination(0, [unfit], len(inputs))
    layer.configure_plugin(dynamic[: len(inputs)], dynamic[len(inputs) :])
    with pytest.raises(ValueError, match="takes"):
        layer.on_shape_change([describe("fp32", (3, 3, 3, 3)), *inputs[1:]], outputs)

    # Only a builder can make a dimension expression, so the ones here are empty.
    asked, given = [], [trt.DimsExprs(len(desc.dims)) for desc in inputs]
    shapes = layer.get_output_shapes(given, [], SimpleNamespace(constant=asked.append))
    assert [len(shape) for shape in shapes] == [len(desc.dims) for desc in outputs]
    return asked


def check(gpu, case, in_place):
    arrays, params = case.filled(), case.plugin.params
    inputs = [param for param in params if param.role in ("in", "update")]
    outputs = [param for param in params if param.role in ("update", "out")]
    in_descs, out_descs = (
        [describe(p.dtype, arrays[p.name].shape) for p in group] for group in (inputs, outputs)
    )
    built = tensorrt.create(trt, case.plugin, in_place=in_place)
    sizes = check_build(built, in_descs, out_descs)
    assert sizes == [size for param in outputs if param.role == "out" for size in param.shape]

    # As on loading a plan: the registry's creator, the serialised fields, then a clone for the context.
    creator = trt.get_plugin_registry().get_creator("OarKernel", "1", "oar")
    layer = creator.create_plugin("layer", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    layer = layer.attach_to_context(None)
    layer.on_shape_change(in_descs, out_descs)

    sources = [gpu.allocate(arrays[param.name].nbytes).address for param in inputs]
    for param, address in zip(inputs, sources, strict=True):
        gpu.upload(address, arrays[param.name])
    aliases = [built.get_aliased_input(i) for i in range(len(outputs))]
    assert [alias >= 0 for alias in aliases] == [in_place and param.role == "update" for param in outputs]
    targets = [
        sources[alias] if alias >= 0 else gpu.allocate(arrays[param.name].nbytes).address
        for param, alias in zip(outputs, aliases, strict=True)
    ]
    workspace = gpu.allocate(built.get_workspace_size([], []))  # poisoned, as a shared one may be
    layer.enqueue(in_descs, out_descs, sources, targets, workspace.address, int(gpu.stream))

    expected = case.by_twin()
    for param, address in zip(outputs, targets, strict=True):
        wanted, tolerance = expected[param.name], TOLERANCE.get(param.dtype, 0)
        got = gpu.download(address, wanted.nbytes).view(wanted.dtype).reshape(wanted.shape)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance / 4)


def main():
    driver = Driver()
    driver.reset(SimulatedGpu())
    gpu = Gpu(find_gpu(0))
    cases = {}
    for group in GROUPS.values():
        cases = {case.plugin.name: case for case in reversed(group().values())} | cases
    assert set(cases) == set(PLUGINS)
    with gpu.active():
        for case in cases.values():
            for in_place in (False, True):
                check(gpu, case, in_place)
    gpu.close()
    assert not driver.faults, driver.faults
    print(f"{len(cases)} kernels ran as layers")


if __name__ == "__main__":
    main()
