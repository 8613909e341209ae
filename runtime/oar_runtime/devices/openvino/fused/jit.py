"""Compiles generated code for this processor through LLVM, keeps it in the model cache, and links it."""

import functools
import threading
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from .. import model_cache

ENTRY = "entry"  # the name of a module's one function
NEEDED = {"+avx2", "+fma", "+f16c"}

_LINKED: dict[Hashable, Any] = {}
_LOCK = threading.Lock()


@functools.cache
def processor() -> tuple[str, str]:
    """This processor's name and features, as LLVM spells them."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def is_supported() -> bool:
    return set(processor()[1].split(",")) >= NEEDED


def registers() -> int:
    """How many vectors of 16 floats the processor's registers hold."""
    return 32 if "+avx512f" in processor()[1].split(",") else 8


def address(emit: Callable[..., None], *settings: Hashable) -> int:
    """The function that `emit(module, *settings)` defines. It stays loaded until the process ends."""
    with _LOCK:  # a library that another thread's replaced would be unloaded
        if (key := (emit, settings, processor())) not in _LINKED:
            _LINKED[key] = _library(*key)
        return int(_LINKED[key][ENTRY])


def _library(emit: Callable[..., None], settings: tuple[Hashable, ...], target: tuple[str, str]) -> Any:
    names = [getattr(each, "__qualname__", each) for each in (emit, *settings)]
    path = model_cache.path_for((names, target, llvmlite.__version__, model_cache.sources()), "llvm-0")
    if (code := model_cache.read(path)) is None:
        emit(module := ir.Module(), *settings)
        model_cache.write(path, code := _compile(module, *target))
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
    return library.link(_linker(), uuid.uuid4().hex)


def _machine(name: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    """The process's linker. JITLink keeps code beside its constants; the default aborts if they lie 2 GB apart."""
    return llvm.create_lljit_compiler(_machine(*processor()), use_jit_link=True)


def _compile(module: Any, name: str, features: str) -> bytes:
    machine = _machine(name, features)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed, tuning = llvm.parse_assembly(str(module)), llvm.create_pipeline_tuning_options(speed_level=1)
    parsed.verify()
    tuning.loop_unrolling = tuning.loop_vectorization = False  # the kernels do both themselves
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))
