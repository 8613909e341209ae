"""The stages that need a GPU but no TensorRT."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from oar_plugins import Argmax, Attention, Mask, Plugin, Sample, Verify, nvrtc
from oar_plugins.dtypes import DTYPES, nbytes
from oar_plugins.fused import MmaAttention
from oar_plugins.state import STATE, Status, record
from oar_plugins.stepping import Stage
from oar_runtime.bench.hardware import COPY_BYTES, best_seconds, gpu_copy_rate
from oar_runtime.devices.cuda.driver import Allocation, Gpu, cuda_version, find_gpu
from tests.support import kernel_cases as cases
from tests.support.kernels import GROUPS, TIMED

from . import Bench, SkippedError


@contextmanager
def open_gpu() -> Iterator[Gpu]:
    with closing(Gpu(find_gpu(0))) as gpu, gpu.active():
        yield gpu


def copy_rate(gpu: Gpu, small: bool) -> float:
    return gpu_copy_rate(gpu, 2**16 if small else COPY_BYTES)


def describe_gpu(bench: Bench) -> None:
    with open_gpu() as gpu:
        bench.note("gpu", str(gpu.info))
        bench.note("driver", cuda_version(gpu.info.driver))
        bench.note("NVRTC", cuda_version(nvrtc.version()))
        bench.note("copy GB/s", copy_rate(gpu, bench.small) / 1e9)


class Rig:
    """Kernels over named buffers. Those that share a parameter's name share its buffer."""

    def __init__(self, gpu: Gpu, plugins: list[Plugin], arrays: dict[str, np.ndarray]) -> None:
        self.gpu, self.plugins = gpu, plugins
        self.memory: dict[str, Allocation] = {}
        for param in (
            param for plugin in plugins for param in plugin.params if param.name not in self.memory
        ):
            given = np.asarray(arrays[param.name], DTYPES[param.dtype]) if param.name in arrays else None
            self.memory[param.name] = gpu.allocate(
                nbytes(param.dtype, param.shape) if given is None else given.nbytes
            )
            gpu.zero(self.memory[param.name])
            if given is not None:
                gpu.upload(self.memory[param.name].address, given)
        cubins = [nvrtc.compile_kernel(plugin.source(), gpu.info.architecture).cubin for plugin in plugins]
        self.functions = [
            gpu.load(cubin, plugin.name, plugin.shared_bytes)
            for cubin, plugin in zip(cubins, plugins, strict=True)
        ]

    def enqueue(self, times: int = 1) -> None:
        for function, plugin in list(zip(self.functions, self.plugins, strict=True)) * times:
            self.gpu.launch(function, plugin, [self.memory[param.name].address for param in plugin.params])

    def graphed(self, times: int = 1) -> Callable[[], None]:
        return partial(self.gpu.replay, self.gpu.capture(partial(self.enqueue, times)))

    def microseconds(self, times: int) -> float:
        replay = self.graphed(times)

        def run() -> None:
            replay()
            self.gpu.wait()

        return best_seconds(run) / times * 1e6

    def contents(self) -> dict[str, np.ndarray]:
        return {name: self.gpu.download(memory.address, memory.size) for name, memory in self.memory.items()}


def check_cases(bench: Bench, gpu: Gpu) -> None:
    groups = {
        group: dict(list(make().items())[: 1 if bench.small else None]) for group, make in GROUPS.items()
    }
    with (
        ThreadPoolExecutor() as pool
    ):  # NVRTC's results are cached, and a failure shows again in its own case
        for source in {case.plugin.source() for chosen in groups.values() for case in chosen.values()}:
            pool.submit(nvrtc.compile_kernel, source, gpu.info.architecture)
    for group, chosen in groups.items():
        for name, case in chosen.items():
            with bench.part(f"{group}, {name}"):
                case.check(gpu)
        bench.note(f"{group} cases", len(chosen))


def against_twins(bench: Bench) -> None:
    with open_gpu() as gpu:
        check_cases(bench, gpu)
        # The same data is read on every launch, so these times are with a warm L2 cache.
        timed = {}
        for rows, length in (
            [(1, 40)] if bench.small else [(1, 512), (1, 4096), (1, 16000), (4, 4096), (16, 4096)]
        ):
            for kind in (Attention, MmaAttention):
                plugin = kind(rows, "bf16", 16, 8, 128, True, 128**-0.5)
                timed[f"{kind.name}, {rows} rows over {length}"] = cases.attention_case(
                    plugin, cases.causal(length, rows)
                )
        logits = np.random.default_rng(0).standard_normal((1, 59392), np.float32) * 3
        timed["argmax"] = cases.Case(Argmax(1, 59392), {"logits": logits})
        timed["sample, top-k and top-p"] = cases.sample_case(logits, temperature=1, top_k=50, top_p=0.9)
        for published in [] if bench.small else TIMED:
            timed |= published()
        for name, case in timed.items():
            bench.note(
                f"{name} (us)", Rig(gpu, [case.plugin], case.arrays).microseconds(1 if bench.small else 200)
            )


def graph_against_eager(bench: Bench) -> None:
    """A decode step's own kernels, with fixed logits in the engines' place, queued past the token limit."""
    attention = Attention(1, "bf16", 16, 8, 128, True, 128**-0.5)
    plugins = [Stage(1), attention, Mask(1, 111), Argmax(1, 111), Sample(1, 111), Verify(1)]
    arrays = cases.attention_case(attention, cases.causal(60, 1)).arrays | {
        "state": cases.state(prompt=30, count=30, limit=42),
        "options": cases.options(temperature=1.5, top_k=30, repetition_penalty=1.1, seed_low=9),
        "history": np.arange(42),
        "logits": np.random.default_rng(0).standard_normal((1, 111)),
    }
    with open_gpu() as gpu:
        eager, graphed = Rig(gpu, plugins, arrays), Rig(gpu, plugins, arrays)
        eager.enqueue(16)
        replay = graphed.graphed()
        for _ in range(16):
            replay()
        expected, got = eager.contents(), graphed.contents()
    lane = record(got["state"].view(np.int32), STATE)
    assert (lane["status"], lane["count"], lane["passes"]) == (Status.AT_LIMIT, 42, 12), lane
    assert not (differing := [name for name in got if not np.array_equal(got[name], expected[name])]), (
        differing
    )
    bench.note("buffers that agree bit for bit", len(got))


def under_sanitizer(bench: Bench) -> None:
    if not (
        sanitizer := shutil.which("compute-sanitizer")
        or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    ):
        raise SkippedError("compute-sanitizer is not on the PATH")
    for tool in ("memcheck", "synccheck", "racecheck"):
        command = [sanitizer, "--tool", tool, "--error-exitcode", "9", sys.executable, "-m", __name__]
        finished = subprocess.run(
            [*command, str(bench.work), *["--small"] * bench.small], capture_output=True, text=True
        )
        print(output := finished.stdout + finished.stderr)
        if "Device not supported" in output:
            raise SkippedError("compute-sanitizer does not support this device")
        with bench.part(tool):
            assert finished.returncode == 0, output[-400:]
            bench.note(tool, "clean")


if __name__ == "__main__":  # what the sanitizer runs
    from pathlib import Path

    inner = Bench(Path(sys.argv[1]), "sanitized", "rtx", "--small" in sys.argv)
    with open_gpu() as opened:
        check_cases(inner, opened)
    sys.exit(bool(inner.failures))
