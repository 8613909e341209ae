"""When the `openvino` device takes the fused steps, and what they cost. test_fused_step.py shows them exact."""

import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from oar_builder.artifact.engine_cache import entries
from oar_runtime import Engine, InputError
from oar_runtime.devices.openvino import kernel_choice
from oar_runtime.devices.openvino.fused import jit
from oar_runtime.devices.openvino.fused.launch import Workers
from oar_runtime.devices.openvino.library import ov
from oar_runtime.home import runtime_cache_folder
from tests.support.commands import environment
from tests.support.oracle import noise_image

IMAGES = [noise_image(60, 90, 1), noise_image(120, 40, 2), noise_image(211, 157)]
ASK = dict(max_new_tokens=8, temperature=0, loop_guard=False, speculation="off")


@pytest.fixture
def glm(artifact):
    return artifact("glm-ocr", dtype="bf16")


@pytest.fixture
def calls(monkeypatch):
    """The number of rows of each call into generated code."""
    counts, bind = [], Workers.bind

    def counted(*given):
        run = bind(*given)
        return lambda rows: (counts.append(rows), run(rows))

    monkeypatch.setattr(Workers, "bind", counted)
    return counts


def read(folder, **keywords):
    with Engine.load(folder, "openvino", **keywords) as engine:
        return engine.kernels, engine.generate(IMAGES[0], **ASK).logprobs


@pytest.mark.parametrize("name", ["glm-ocr", "xiaomi-ocr"])
def test_a_step_is_one_call_on_its_live_rows_and_none_into_openvino(artifact, name, calls, monkeypatch):
    inferences, infer = [], ov.InferRequest.start_async
    monkeypatch.setattr(ov.InferRequest, "start_async", lambda request: inferences.append(infer(request)))
    with Engine.load(artifact(name, dtype="bf16"), "openvino", lanes=3) as engine:
        engine.generate(prompt="Read", **ASK | dict(max_new_tokens=1))
        for_prefill, calls[:] = len(inferences), []
        engine.generate(prompt="Read", **ASK)
        assert calls == [None, *[1] * 7] and len(inferences) == 2 * for_prefill  # the first call is the head
        engine._device.run("decode")  # after the stop
        assert len(calls) == 8
        engine.generate(IMAGES, **ASK | dict(max_new_tokens=40))
        assert max(filter(None, calls)) == 3


@pytest.mark.parametrize("quantize", [{}, dict(quantize="int8")], ids=str)
def test_every_matrix_is_read_from_the_file_as_it_is_stored(artifact, quantize):
    with Engine.load(artifact("glm-ocr", dtype="bf16", **quantize), "openvino") as engine:
        assert engine.generate(IMAGES[0], **ASK | dict(speculation="mtp")).stats.drafted
        device = engine._device
        assert not [branch for model in device._groups for branch in model if branch[0].packed]
        weights = {name: array for name, array in device._arrays.items() if name not in device.buffers}
        assert len(weights) > 20 and not any(array.flags.writeable for array in weights.values())


def test_kernels_are_cached_and_compiled_again_when_damaged(glm, tmp_path, monkeypatch):
    monkeypatch.setenv("OAR_HOME", str(tmp_path))
    compiled, compile_ = [], jit._compile
    monkeypatch.setattr(jit, "_compile", lambda *given: compiled.append(given) or compile_(*given))

    def as_a_new_process():
        monkeypatch.setattr(jit, "_LINKED", {})
        compiled.clear()
        return read(glm), len(compiled)

    expected, count = as_a_new_process()
    files = list(runtime_cache_folder().glob("*-llvm-*"))
    assert len(files) == count > 5 and as_a_new_process() == (expected, 0)
    assert {entry.description for entry in entries() if entry.path in files} == {"kernels for llvm"}
    files[0].write_bytes(b"")
    files[1].write_bytes(files[1].read_bytes().replace(b"ELF", b"ELK"))
    assert as_a_new_process() == (expected, 2)
    monkeypatch.setattr(jit, "processor", lambda: ("x86-64-v3", "+avx2,+fma,+f16c"))
    assert as_a_new_process() == (expected, count)


def test_the_two_choices_do_not_take_each_others_cached_models(glm, tmp_path, monkeypatch):
    monkeypatch.setenv("OAR_HOME", str(tmp_path))
    (fused, ours), (unfused, theirs) = read(glm), read(glm, kernels="tensorrt")
    assert (fused.name, unfused.name) == ("fused", "openvino") and ours == pytest.approx(theirs, abs=0.05)
    assert len(list(runtime_cache_folder().glob("*-openvino-*"))) == 3  # the tower twice, and prefill


@pytest.mark.parametrize("lack", ["fused steps", "AVX2", "llvmlite", "x86-64"])
def test_without_what_they_need_auto_takes_openvinos_graph_and_fused_is_refused(
    artifact, glm, lack, monkeypatch
):
    folder = artifact("glm-ocr") if lack == "fused steps" else glm
    if lack == "AVX2":
        monkeypatch.setattr(jit, "processor", lambda: ("sandybridge", "+avx,-avx2,-fma,-f16c"))
    elif lack == "llvmlite":
        monkeypatch.setitem(sys.modules, "llvmlite", None)
        monkeypatch.delitem(sys.modules, jit.__name__)
        monkeypatch.delattr(jit.__name__)
    elif lack == "x86-64":
        monkeypatch.setattr(kernel_choice.platform, "machine", lambda: "aarch64")
    kernels, logprobs = read(folder)
    assert kernels.name == "openvino" and lack in kernels.reason and len(logprobs) == 8
    with pytest.raises(InputError, match=f"cannot run: .*{lack}.*--kernels auto"):
        read(folder, kernels="fused")


def test_an_unused_rows_stale_logits_are_not_sampled(glm):
    options = ASK | dict(speculation="mtp", draft_tokens=1, temperature=0.8, top_p=0.9, seed=1)
    with Engine.load(glm, "openvino") as engine:
        expected = engine.generate(prompt="Read", **options)
        engine._device._arrays["logits"][:] = np.nan
        assert (
            engine.generate(prompt="Read", **options).token_ids == expected.token_ids
            and expected.stats.drafted
        )


AFTER_MAIN = """
import sys, threading
from oar_runtime import Engine
from tests.support.oracle import noise_image

engine = Engine.load(sys.argv[1], sys.argv[2], kernels=sys.argv[3], threads=2)

def read():
    threading.main_thread().join()
    print(len(engine.generate(noise_image(211, 157), max_new_tokens=3, loop_guard=False).token_ids))

threading.Thread(target=read).start()
"""


@pytest.mark.parametrize(
    "choice", [("openvino", "fused"), ("openvino", "tensorrt"), ("cpu", "auto")], ids=str
)
def test_a_thread_goes_on_reading_after_the_main_thread_has_ended(glm, choice):
    env = environment() | dict(OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2")
    command = [sys.executable, "-c", AFTER_MAIN, glm, *choice]
    finished = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert finished.stdout == "3\n", finished.stderr


def test_workers_that_are_dropped_unclosed_end_their_helpers():
    helpers = Workers(4)._helpers
    gc.collect()
    for helper in helpers:
        helper.join(30)
    assert [helper.is_alive() for helper in helpers] == [False] * 3


def test_it_takes_openvinos_threads_and_leaves_none_behind(glm):
    for threads in (1, 2, 1000):
        with Engine.load(glm, "openvino", threads=threads) as engine:
            engine.generate(IMAGES[0], **ASK)
            (model, *_) = (runner.model for runner in engine._device._models.values())
            used = engine._device._fused.workers.threads
            assert used == model.get_property("INFERENCE_NUM_THREADS") <= min(threads, os.cpu_count())
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("oar-step")]
