"""The fused step through the whole engine: exact on the simulated driver and on a CPU, and no worse than TensorRT's."""

import json
import logging

import numpy as np
import pytest

from oar_builder.artifact.engine_cache import entries
from oar_plugins.state import STATE, Status
from oar_runtime import DeviceError, Engine, InputError
from oar_runtime.decoding.buffers import SequenceBuffers
from oar_runtime.decoding.loop import DecodeLoop
from oar_runtime.decoding.prefill import prefill
from oar_runtime.decoding.sequence import Caller, Lane, Sequence
from oar_runtime.home import runtime_cache_folder
from tests.support import scripted
from tests.support.checkpoints import random_tensor
from tests.support.commands import ROOT, assert_one_error, oar_run
from tests.support.families import FAMILIES
from tests.support.fused_cases import rounded_by_row_count
from tests.support.glm_ocr import write_glm
from tests.support.oracle import assert_close, forced_trace, noise_image

IMAGE, TEXT = noise_image(211, 157), "Read this."
LONG = dict(max_new_tokens=24, loop_guard=False, temperature=0)


def write_near_ties(folder):
    """Every token has a twin, whose row of the head differs in the last bits of a few channels."""

    def tensor(name, shape):
        values = random_tensor(name, shape)
        if name == "lm_head.weight":
            values[1::2] = values[:-1:2] * np.where(
                np.random.default_rng(0).random(values[1::2].shape) < 0.1, 1.008, 1
            )
        return values

    return write_glm(folder, tensor=tensor)


@pytest.fixture
def glm(artifact):
    return artifact("glm-ocr", dtype="bf16")


@pytest.fixture
def near_ties(artifact):
    return artifact("near-ties", write_near_ties, dtype="bf16")


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("OAR_HOME", str(tmp_path / "home"))


@pytest.fixture(params=["cuda", "openvino"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def read(engine, images=IMAGE, **options):
    return engine.generate(images, banned_token_ids=engine.processor.stop_tokens, **LONG | options)


def exactly(result):
    return result.token_ids, result.logprobs


QUICK = [("glm-ocr", "bf16", None), ("glm-ocr", "bf16", "int8"), ("nemotron-parse", "fp16", None)]


@pytest.mark.parametrize(
    ("name", "dtype", "quantize"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in [(name, "bf16", q) for name, f in FAMILIES.items() if f.quick for q in (None, "int8")]
        + QUICK[2:]
        if case[0] != "jina-ocr"
    ],
)
def test_every_dense_family_passes_the_check_and_is_close_to_transformers(
    artifact, checkpoint, device, name, dtype, quantize
):
    family = FAMILIES[name]
    with Engine.load(
        artifact(name, dtype=dtype, **{"quantize": quantize} if quantize else {}), device, lanes=4
    ) as engine:
        assert engine.kernels.name == "fused", engine.kernels.reason
        assert engine.generate(IMAGE, max_new_tokens=6, **family.options).token_ids
        if family.causal:
            theirs = family.expected(checkpoint(name), [IMAGE], TEXT, 6)
            ours = forced_trace(engine, [IMAGE], TEXT, theirs.token_ids)
            assert_close(ours.logits, theirs.logits, 1e-1 if quantize else 4e-2)


def test_a_rows_logits_have_the_same_bits_in_steps_of_1_4_16_and_64_rows(artifact, device):
    """Rows 124 to 139 are tried, and a new tile of keys begins at 128."""
    with Engine.load(artifact("hpd-parsing", dtype="bf16"), device, kernels="fused", lanes=4) as engine:
        device, rng = engine._device, np.random.default_rng(0)
        request, buffers = engine.prepare(None, prompt="x" * 124), SequenceBuffers(device)
        tokens = rng.integers(0, 256, 16).tolist()

        def started(seat, text):
            seq, lane = (
                Sequence(device.capabilities, 200, engine.processor, request, Caller()),
                Lane(seat, 256 * seat),
            )
            list(prefill(buffers, None, seq, lane))
            seq.tokens[124:], lane.ready = text, False
            return seq, lane

        def alone(rows):
            (seq, lane), logits = started(0, tokens), []
            for at in range(0, 16, rows):
                buffers.upload(seq, lane, 124 + at + 1, drafts=rows - 1)
                device.run(device.capabilities.step_programs[rows])
                logits.append(device.read("logits", rows))
            return np.concatenate(logits)

        with device.active():
            expected = alone(1)
            assert alone(4).tobytes() == alone(16).tobytes() == expected.tobytes()
            assert len(np.unique(expected, axis=0)) == 16 and device.buffers["logits"].shape[0] == 64
            for seat in range(4):
                text = tokens if seat == 2 else rng.integers(0, 256, 16).tolist()
                seq, lane = started(seat, text)
                buffers.upload(seq, lane, 125, drafts=15)
                lane.ready = True
                buffers.take_alone(None)
            device.run("lanes")
            assert (device.read("lanes.state").view(STATE)["status"][:4] == Status.RUNNING).all()
            assert device.read("logits")[32:48].tobytes() == expected.tobytes()


def variations(engine, monkeypatch, **options):
    """One request in every way of decoding it. The first is plain."""
    yield (plain := read(engine, speculation="off", **options))
    yield read(engine, speculation="mtp", **options)
    others = [noise_image(30 + 9 * i, 56, i) for i in range(15)]
    yield read(engine, [*others[:6], IMAGE, *others[6:]], **options)[6]
    for right in scripted.FORCED.values():
        with monkeypatch.context() as patch:
            scripted.force_drafts(patch, plain.token_ids, right, 347)
            yield read(engine, speculation="lookup", **options)


@pytest.mark.parametrize(
    "options", [{}, pytest.param(dict(temperature=0.9, top_k=40, seed=1), marks=pytest.mark.slow)]
)
def test_speculation_and_lanes_change_no_token_or_log_probability(near_ties, device, monkeypatch, options):
    with Engine.load(near_ties, device, kernels="fused", lanes=16) as engine:
        plain, *others = variations(engine, monkeypatch, **options)
        logits = np.sort(forced_trace(engine, [IMAGE], "Text Recognition:", plain.token_ids).logits)
    assert np.median(logits[:, -1] - logits[:, -2]) < 2**-7  # less than bf16 can tell apart
    assert [exactly(result) for result in others] == [exactly(plain)] * 5
    assert others[0].stats.drafted and others[2].stats.accepted > 20


def test_that_test_fails_when_rounding_depends_on_the_row_count(near_ties, cuda, monkeypatch):
    cuda.tamper = rounded_by_row_count
    with Engine.load(near_ties, "cuda", kernels="fused", lanes=16) as engine:
        results = variations(engine, monkeypatch)
        plain = next(results)
        assert any(exactly(result) != exactly(plain) for result in results)


@pytest.mark.parametrize(
    "name", ["glm-ocr", *(pytest.param(n, marks=pytest.mark.slow) for n in ("xiaomi-ocr", "hpd-parsing"))]
)
def test_a_request_that_loses_its_cache_goes_on_with_the_same_bits(artifact, device, monkeypatch, name):
    preempted, step = [], DecodeLoop.step

    def interrupted(loop):
        for seq in loop.scheduler.seqs:
            if len(seq.output) > 4 + 20 * len(preempted):
                preempted.append(loop.scheduler.preempt(seq))
        return step(loop)

    with Engine.load(artifact(name, dtype="bf16"), device, kernels="fused", lanes=2) as engine:
        plain = read(engine, speculation="off", max_new_tokens=40)
        monkeypatch.setattr(DecodeLoop, "step", interrupted)
        assert exactly(read(engine, speculation="off", max_new_tokens=40)) == exactly(plain)
    assert len(preempted) == 2


@pytest.mark.parametrize(("architecture", "overlapping"), [(89, 0), (90, 16)])
def test_a_step_runs_no_engine_and_overlaps_its_launches_from_sm90_on(
    artifact, cuda, architecture, overlapping
):
    cuda.gpu.architecture = architecture
    built = artifact("glm-ocr", dtype="bf16", **{"target": ()} if overlapping else {})
    with Engine.load(built, "cuda", kernels="fused", graph=False) as engine, engine._device.active():
        cuda.calls.clear(), cuda.launched.clear()
        engine._device.run("decode")
        engine._device.wait()
        assert cuda.launched["engine"] == 0 and cuda.launched.total() == 3 * 5 + 8
        assert cuda.calls["cuLaunchKernelEx"] == overlapping
        kernels = ("norm_rows", "matmul", "mma_attention") if overlapping else ()
        assert cuda.carveouts == dict.fromkeys(kernels, 100)
        assert cuda.grids["matmul"] == cuda.grids["mma_attention"] == (1, cuda.gpu.multiprocessors, 1)


def tokens_and_choice(path, **settings):
    with Engine.load(path, "cuda", lanes=2, **settings) as engine:
        return read(engine, max_new_tokens=6).token_ids, engine.kernels


# Results that differ a little from launch to launch, as those of a race do.
UNSTEADY = "static int calls; value *= float(scale) + ++calls % 997 * 1e-6f;"


def replacing(old, new):
    return lambda source: source.replace(old, new)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (replacing("i % 2 * 8 < BLOCK_ROWS &&", "i % 2 == 0 &&"), "of verify is off"),
        (
            replacing("store_pack(in_cache(keys, slot, channel), key), ", ""),
            "layers.0.keys in step 2 of decode is off",
        ),
        (replacing("value *= float(scale);", UNSTEADY), "one after another"),
        (rounded_by_row_count, "depend on the other rows"),
        pytest.param(
            replacing("w = 0; w < WARPS; w++) value", "w = 1; w < WARPS; w++) value"),
            "of head is off",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            replacing("value *= float(scale);", "value *= NAN;"), "of head is off", marks=pytest.mark.slow
        ),
    ],
)
def test_a_wrong_kernel_makes_auto_fall_back_with_the_right_tokens(glm, cuda, caplog, fault, symptom):
    expected, _ = tokens_and_choice(glm, kernels="tensorrt")
    cuda.tamper = fault
    for compares in (True, False):
        caplog.clear(), cuda.launched.clear()
        tokens, kernels = tokens_and_choice(glm)
        assert (tokens, kernels.name, bool(cuda.launched["matmul"])) == (expected, "tensorrt", compares)
        (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
        assert "wrong results" in kernels.reason and symptom in kernels.reason and kernels.reason in warning


def test_slower_steps_are_not_used(glm, cuda, caplog):
    cuda.microseconds["matmul"] = 9
    _, kernels = tokens_and_choice(glm)
    assert kernels == (
        "tensorrt",
        "the fused steps are slower (decode takes 0.127 ms against TensorRT's 0.049)",
    )
    assert kernels.reason in caplog.text


def test_the_verdict_is_remembered_for_each_gpu_and_a_damaged_one_is_made_again(glm, cuda, caplog):
    def compares(**settings):
        cuda.calls.clear()
        with Engine.load(glm, "cuda", **settings) as engine:
            assert engine.kernels.name == "fused"
        return cuda.calls["cuEventRecord"] > 0

    assert [compares(graph=False), compares(), compares(), compares(graph=False)] == [
        True,
        True,
        False,
        False,
    ]
    (verdict,) = runtime_cache_folder().glob("*.json")
    assert "choice of kernels for SimulatedGPU" in [entry.description for entry in entries()]
    for damage in (b'{"name": "fus', b'{"name": "other", "reason": ""}', b"[]"):
        verdict.write_bytes(damage)
        assert compares()
    cuda.gpu.driver += 10
    assert compares() and not caplog.records


def test_a_launch_that_the_gpu_refuses_falls_back(glm, cuda):
    expected, _ = tokens_and_choice(glm, kernels="tensorrt")
    cuda.failures["cuFuncSetAttribute"] = (1, "INVALID_VALUE")
    tokens, kernels = tokens_and_choice(glm)
    assert (tokens, kernels.name) == (expected, "tensorrt") and "could not run" in kernels.reason


def test_a_kernel_that_faults_is_not_tried_again(glm, cuda):
    cuda.tamper = replacing("x += first_row * INPUTS;", "x += 1;")
    with pytest.raises(DeviceError, match=r"fused steps faulted.*new process"):
        tokens_and_choice(glm)
    assert "misaligned" in cuda.faults.pop()
    assert tokens_and_choice(glm)[1].name == "tensorrt"


def test_doctor_and_bench_say_which_steps_ran_and_why(glm, cuda, tmp_path, monkeypatch):
    monkeypatch.setattr("oar_runtime.bench.hardware.COPY_BYTES", 2**16)
    monkeypatch.setattr("oar_runtime.cli.diagnosis._self_test", lambda card: [])
    IMAGE.save(image := tmp_path / "page.png")
    bench = ("bench", image, "--engine", glm, "--max-new-tokens", 3, "--repeats", 1, "--speculation", "off")

    def finding():
        return json.loads(oar_run("doctor", "--engine", glm, "--json").stdout)["checks"][-1]

    assert (found := finding())["status"] == "ok" and found["detail"].startswith("fused, since they agree")
    report = json.loads(oar_run(*bench, "--json").stdout)
    assert f"{report['kernels']}, since {report['kernels_reason']}" == found["detail"]
    assert "Kernels: tensorrt, since they were asked for." in oar_run(*bench, "--kernels", "tensorrt").stdout

    cuda.gpu.name, cuda.microseconds["matmul"] = "Another GPU", 9
    assert (found := finding())["status"] == "warning" and "slower" in found["detail"]


def test_fused_is_refused_where_it_cannot_run(artifact, glm, cuda):
    with pytest.raises(InputError, match=r"no fused steps.*not fp32.*--kernels auto"):
        Engine.load(artifact("glm-ocr"), "cuda", kernels="fused")
    with pytest.raises(InputError, match="auto, fused or tensorrt"):
        Engine.load(glm, "cuda", kernels="fast")
    page = ROOT / "examples" / "page.png"
    assert_one_error(
        oar_run("ocr", page, "--engine", glm, "--device", "cpu", "--kernels", "fused"), "has no fused kernels"
    )
    cuda.gpu = None
    with pytest.raises(DeviceError, match=r"Cannot use CUDA.*--device openvino"):
        Engine.load(glm, kernels="fused")


@pytest.mark.parametrize("call", ["cuEventCreate", "cuLaunchKernelEx"])
def test_running_out_of_memory_while_comparing_is_an_error_and_no_choice(artifact, cuda, call):
    portable = artifact("glm-ocr", dtype="bf16", target=())
    cuda.gpu.architecture, cuda.failures[call] = 90, (1, "OUT_OF_MEMORY")
    with pytest.raises(DeviceError, match=r"OUT_OF_MEMORY.*--lanes"):
        tokens_and_choice(portable)
    assert not list(runtime_cache_folder().glob("*.json"))
