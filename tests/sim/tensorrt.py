"""A strict stand-in for TensorRT's runtime, which cannot load a plan without a GPU.

It computes the plan's read-back network on the simulated device, rounding as the network declares,
and enforces the rules in NVIDIA's headers. The builder is the real one.
"""

import hashlib
import types
import weakref

import numpy as np
import tensorrt_rtx as trt

from oar_plugins.dtypes import DTYPES, nbytes
from oar_runtime.artifact import Artifact
from oar_runtime.devices.cpu.interpreter import Interpreter

from .memory import POISON, Fault

RTX_ONLY = {
    "ComputeCapability",
    "CudaGraphStrategy",
    "DynamicShapesKernelSpecializationStrategy",
    "EngineInvalidityDiagnostics",
    "EngineValidity",
    "IRuntimeCache",
    "REQUIRE_USER_ALLOCATION",
    "create_runtime_cache",
    "dynamic_shapes_kernel_specialization_strategy",
    "engine_header_size",
    "get_compute_capability",
    "get_engine_validity",
    "is_stream_capturable",
    "num_compute_capabilities",
    "set_compute_capability",
    "set_runtime_cache",
}
PLANS = {}  # by digest: the network and its scratch bytes
driver = None


def install(simulated):
    global driver
    driver = simulated
    trt.Runtime = Runtime
    read_plan = Artifact.plan

    def plan(artifact, engine):
        """Plans are opaque, so note what each was made from as the runtime reads it."""
        data = read_plan(artifact, engine)
        PLANS[_digest(data)] = (artifact.network(engine), artifact.manifest.engines[engine]["scratch_bytes"])
        return data

    Artifact.plan = plan


def _digest(plan):
    return hashlib.sha256(plan).digest()


def _require(condition, rule):
    if not condition:
        driver.faults.append(rule)
        raise Fault(rule)


def _runs_out(name, logger):
    """As in TensorRT, the cause is logged first, and other errors follow from it."""
    if out := driver.runs_out(name):
        logger.log(trt.ILogger.ERROR, "Error Code 1: Cuda Runtime (out of memory)")
        logger.log(trt.ILogger.ERROR, f"Error Code 4: Internal Error ({name} failed)")
    return out


class _Owned:
    """TensorRT's objects must be destroyed before what made them, with the CUDA context current."""

    def __init__(self, *owners):
        _require(driver.has_context, f"{type(self).__name__} was made with no current context")
        self._owners = [weakref.ref(owner) for owner in owners]
        self._faults = driver.faults
        driver.tensorrt.add(self)

    def __del__(self):
        if any(owner() is None for owner in self._owners):
            self._faults.append(f"{type(self).__name__} outlived what made it")


class Runtime(_Owned):
    engine_header_size = 64
    refusal = 0  # a test may set diagnostics here

    def __new__(cls, logger):
        if _runs_out("Runtime", logger):
            raise TypeError("pybind11::init(): factory function returned nullptr")
        return super().__new__(cls)

    def __init__(self, logger):
        super().__init__()
        self._logger = logger

    def get_engine_validity(self, header):
        _require(len(header) >= self.engine_header_size, "the header is too short")
        return (trt.EngineValidity.INVALID if self.refusal else trt.EngineValidity.VALID), self.refusal

    def deserialize_cuda_engine(self, plan):
        driver.calls["deserialize_cuda_engine"] += 1
        if self.refusal:
            self._logger.log(trt.ILogger.ERROR, "the simulated runtime refuses this plan")
            return None
        if _runs_out("deserialize_cuda_engine", self._logger):
            return None
        return ICudaEngine(self, *PLANS[_digest(plan)])


class IRuntimeCache(_Owned):
    def __init__(self):
        super().__init__()
        self._compiled = set()

    def serialize(self):
        return memoryview(" ".join(["cache", *sorted(self._compiled)]).encode())

    def deserialize(self, blob):
        if not bytes(blob).startswith(b"cache"):
            return False
        self._compiled |= set(bytes(blob).decode().split()[1:])
        return True


class IRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self):
        self._cache, self._strategy = None, trt.ExecutionContextAllocationStrategy.STATIC

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine(_Owned):
    def __init__(self, runtime, network, scratch_bytes):
        super().__init__(runtime)
        self._logger = runtime._logger
        self._interpreter, self._name = Interpreter(network, rounding=True), network.digest()
        self.device_memory_size_v2 = scratch_bytes

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config):
        driver.calls["create_execution_context"] += 1
        if _runs_out("create_execution_context", self._logger):
            return None
        strategy, cache = config, None
        if isinstance(config, IRuntimeConfig):
            strategy, cache = config._strategy, config._cache and config._cache()
        _require(
            strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED, "a context owns its scratch"
        )
        if cache is None or self._name not in cache._compiled:
            driver.calls["compile"] += 1
        if cache is None:
            return IExecutionContext(self)
        cache._compiled.add(self._name)
        context = IExecutionContext(self, cache)
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        if config.dynamic_shapes_kernel_specialization_strategy == strategies.EAGER:
            context._specialized = set()
        return context


class IExecutionContext(_Owned):
    capturable = True  # a test may clear this

    def __init__(self, engine, *others):
        super().__init__(engine, *others)
        self._logger = engine._logger
        self._interpreter, self._scratch_bytes = engine._interpreter, engine.device_memory_size_v2
        network = self._interpreter.network
        self._inputs = {f"in{i}": node for i, node in enumerate(network.inputs)}
        self._outputs = {f"out{i}": network.nodes[node] for i, node in enumerate(network.outputs)}
        self._shapes = {name: tuple(node["shape"]) for name, node in self._inputs.items()}
        self._addresses, self._scratch, self._warm = {}, None, False
        self._has_run = False
        self._specialized = None  # the shapes that it has compiled for, if it does so

    def set_input_shape(self, name, shape):
        node = self._inputs[name]
        least, _, most = node["profile"]
        _require(
            least <= shape[0] <= most and list(shape[1:]) == node["shape"][1:],
            f"{shape} is outside the profile",
        )
        self._shapes[name], self._warm = tuple(shape), False
        return True

    def set_tensor_address(self, name, address):
        _require(name in self._inputs or name in self._outputs, f"the engine has no tensor {name}")
        _require(address and address % 256 == 0, f"{name} is not aligned to 256 bytes")
        self._addresses[name] = address
        return True

    def set_device_memory(self, address, size):
        _require(address % 256 == 0 and size >= self._scratch_bytes, "the scratch is misaligned or too small")
        self._scratch = (address, size)

    def is_stream_capturable(self, stream):
        return self.capturable

    def execute_async_v3(self, stream):
        driver.calls["execute_async_v3"] += 1
        _require(driver.has_context, "an engine was run with no current context")
        _require(
            self._scratch and len(self._addresses) == len(self._inputs) + len(self._outputs),
            "not all is bound",
        )
        _require(all(-1 not in shape for shape in self._shapes.values()), "a dynamic shape was not set")
        named = {
            (node["rows"], self._shapes[name][0]) for name, node in self._inputs.items() if "rows" in node
        }
        _require(len(named) == len(dict(named)), "dimensions of one name differ")
        if _runs_out("execute_async_v3", self._logger):
            return False
        if stream in driver.captures:
            _require(self._warm, "a context was captured before it had run at this shape")
            if not self.capturable:
                driver.invalidate_captures()
            if driver.captures[stream] is None:
                return False
        self._warm = True
        if self._specialized is not None:
            driver.calls["specialize"] += (shapes := tuple(self._shapes.values())) not in self._specialized
            driver.calls["run specialized"] += 1
            self._specialized.add(shapes)
        driver.calls["first run"] += not self._has_run
        self._has_run = True
        work = _Run(weakref.ref(self), dict(self._shapes), dict(self._addresses), self._scratch)
        driver.enqueue(stream, work)
        driver.enqueue(stream, lambda: driver.spend("engine"))
        return True


class _Run:
    """An enqueue keeps the addresses that were bound when it was made, as a captured one does."""

    def __init__(self, context, shapes, addresses, scratch):
        self.context, self.shapes, self.addresses, self.scratch = context, shapes, addresses, scratch

    def __call__(self):
        context = self.context()
        _require(context is not None, "a context was destroyed while its work could still run")
        driver.memory.bytes(*self.scratch)[:4096] = POISON
        inputs = [
            self._array(name, node["dtype"], self.shapes[name]) for name, node in context._inputs.items()
        ]
        with np.errstate(all="ignore"):
            results = context._interpreter(inputs)
            pairs = zip(context._outputs.items(), results, strict=True)
            outputs = [self._array(name, node["dtype"], result.shape) for (name, node), result in pairs]
            spans = [  # a tensor with no elements still has an address
                (self.addresses[name], self.addresses[name] + max(array.nbytes, 1))
                for name, array in zip([*context._outputs, *context._inputs], outputs + inputs, strict=True)
            ]
            for i, (start, end) in enumerate(spans[: len(outputs)]):
                apart = all(end <= other or other_end <= start for other, other_end in spans[i + 1 :])
                _require(apart, "an output overlaps another tensor")
            for output, result in zip(outputs, results, strict=True):
                output[...] = result

    def _array(self, name, dtype, shape):
        return (
            driver.memory.bytes(self.addresses[name], nbytes(dtype, shape)).view(DTYPES[dtype]).reshape(shape)
        )


class _Classic:
    """An object of TensorRT-RTX with the members that classic TensorRT lacks hidden."""

    WRAPPED = ("Builder", "BuilderFlag", "IBuilderConfig", "Runtime", "ICudaEngine", "IExecutionContext")

    def __init__(self, target):
        vars(self)["_target"] = target

    def __getattr__(self, name):
        if name in RTX_ONLY:
            raise AttributeError(f"classic TensorRT has no {name}")
        value = getattr(self._target, name)
        is_method = isinstance(value, (types.MethodType, types.BuiltinMethodType))
        return _Classic(value) if name in self.WRAPPED or is_method else value

    def __setattr__(self, name, value):
        getattr(self, name)
        setattr(self._target, name, value)

    def __call__(self, *arguments):
        result = self._target(*(each._target if isinstance(each, _Classic) else each for each in arguments))
        return _Classic(result) if type(result).__name__ in self.WRAPPED else result


def classic_module():
    return _Classic(trt)
