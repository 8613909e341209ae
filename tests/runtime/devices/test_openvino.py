"""The `openvino` device against the `cpu` device. tests/recipes/test_families.py holds it to transformers."""

import mmap
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from oar_builder.artifact.engine_cache import entries
from oar_builder.trt.readback import READERS
from oar_runtime import DeviceError, Engine, InputError, devices
from oar_runtime.artifact import WEIGHTS, Artifact
from oar_runtime.devices.cores import default_threads
from oar_runtime.devices.cpu.operations import ACTIVATIONS, OPERATIONS, UFUNCS
from oar_runtime.devices.openvino import library, operations
from oar_runtime.devices.openvino.library import as_array, as_tensor, core, op, ov
from oar_runtime.devices.openvino.lowering import Lowering
from oar_runtime.devices.openvino.subgraphs import Subgraph
from oar_runtime.home import runtime_cache_folder
from oar_runtime.recipe import find_recipe
from tests.support.commands import ROOT, assert_one_error, environment, oar_run
from tests.support.families import FAMILIES
from tests.support.oracle import noise_image

IMAGES = [noise_image(211, 157), noise_image(60, 90, 1), noise_image(120, 40, 2)]
ASK = dict(max_new_tokens=20, temperature=0, loop_guard=False)
PAGE = ROOT / "examples/page.png"
ARCHITECTURES = [name for name, family in FAMILIES.items() if family.quick]
slow = pytest.mark.slow


def assert_as_on_the_cpu(folder, images=IMAGES[:1], lanes=1, kernels="auto", **options):
    with (
        Engine.load(folder, "cpu", lanes=lanes) as reference,
        Engine.load(folder, "openvino", lanes=lanes, kernels=kernels) as engine,
    ):
        expected, results = (each.generate(images, **ASK | options) for each in (reference, engine))
        # Random drafts are refused whatever they are, so only its KV cache shows what a draft model computed.
        rows = results[0].stats.prompt_tokens + len(results[0].token_ids) - 4 if lanes == 1 else 0
        for name in engine._device._pools:
            ours, theirs = (each._device.read(name, rows) for each in (engine, reference))
            np.testing.assert_allclose(ours, theirs, atol=1e-3, err_msg=name)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert (ours.stats.drafted, ours.stats.accepted) == (theirs.stats.drafted, theirs.stats.accepted)
    return results


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OAR_HOME", str(tmp_path / "home"))


@pytest.fixture
def no_bf16(monkeypatch):
    monkeypatch.setattr(library, "has_bf16", lambda: False)


@pytest.fixture
def lowered(monkeypatch):
    """Each model that is built, and so not found in the cache."""
    models, build = [], Lowering.model
    monkeypatch.setattr(Lowering, "model", lambda *given: models.append(build(*given)) or models[-1])
    return models


def attends(model):
    return any(node.get_type_name() == "PagedAttentionExtension" for node in model.get_ops())


def cacheable(models):
    """OpenVINO cannot import a model with PagedAttention."""
    return [model for model in models if not attends(model)]


def test_every_operation_has_a_lowering():
    assert set(operations.LOWERINGS) == {name for name, *_ in READERS.values()} - {"constant"}
    assert set(operations.LOWERINGS) > set(OPERATIONS)
    assert set(operations.POINTWISE) == {*UFUNCS, *ACTIVATIONS}


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_each_pointwise_operation_gives_numpys_values(dtype):
    rng = np.random.default_rng(0)
    for kind, function in UFUNCS.items():
        if dtype is np.int32 and kind in ("div", "exp", "log", "sqrt", "recip", "sin", "cos", "floor"):
            continue
        arrays = (rng.uniform(1, 9, (function.nin, 64)) * rng.choice([-1, 1], (function.nin, 64))).astype(
            dtype
        )
        arrays = (
            arrays > 0 if kind in ("and", "or", "not") else abs(arrays) if kind in ("log", "sqrt") else arrays
        )
        inputs = [op.parameter([64], array.dtype) for array in arrays]
        model = ov.Model([operations.POINTWISE[kind](*inputs)], inputs)
        ours = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(list(arrays))[0]
        np.testing.assert_allclose(ours, function(*arrays), rtol=1e-5, atol=1e-6, err_msg=kind)


def test_arrays_and_tensors_share_memory_in_every_type():
    for name in library.TYPES:
        array = np.ones((3, 4), library.DTYPES[name])
        back = as_array(as_tensor(array))
        assert (back.dtype, back.shape) == (array.dtype, array.shape) and np.shares_memory(back, array)


@pytest.mark.parametrize(
    ("name", "speculation"),
    [
        ("glm-ocr", "mtp"),
        ("glm-ocr", "lookup"),
        ("hunyuan-ocr", "dflash"),
        ("hpd-parsing", "mtp"),
        ("jina-ocr", "mtp"),
    ],
)
def test_each_drafter_drafts_what_it_does_on_the_cpu(artifact, name, speculation):
    (result,) = assert_as_on_the_cpu(artifact(name), speculation=speculation)
    assert result.stats.drafted


@pytest.mark.parametrize("name", ["glm-ocr", "xiaomi-ocr", "jina-ocr"])
def test_a_batch_gives_the_cpus_tokens(artifact, name):
    assert_as_on_the_cpu(artifact(name), IMAGES, 3, speculation="lookup", max_new_tokens=70)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("glm-ocr", dict(dtype="bf16")),
        ("glm-ocr", dict(quantize="int8")),
        ("glm-ocr", dict(quantize="int8", dtype="bf16")),
        pytest.param("hunyuan-ocr", dict(quantize="int8", dtype="bf16"), marks=slow),
        pytest.param("glm-ocr", dict(quantize="int8", dtype="fp16"), marks=slow),
        pytest.param("glm-ocr", dict(quantize="fp8"), marks=slow),
        *(pytest.param(name, dict(dtype="bf16"), marks=slow) for name in ARCHITECTURES if name != "glm-ocr"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kernels", ["auto", "tensorrt"])
def test_narrow_weights_in_float32_give_the_cpus_tokens(artifact, name, flags, kernels, no_bf16):
    folder, options = artifact(name, **flags), FAMILIES[name].options | dict(kernels=kernels)
    if kernels == "tensorrt" and Artifact.open(folder).manifest.unfused:
        pytest.skip("auto takes these steps too")
    drafters = set(find_recipe(FAMILIES[name].recipe).speculation) & {"mtp", "dflash"}
    for drafter in drafters if Artifact.open(folder).manifest.programs.get("draft") else ():
        assert_as_on_the_cpu(folder, speculation=drafter, **options)
    assert_as_on_the_cpu(folder, IMAGES, 3, speculation="off", **options)


def test_another_requests_nan_in_the_pool_stays_unseen(artifact):
    with Engine.load(artifact("glm-ocr"), "openvino") as engine:
        expected = engine.generate(IMAGES[1], **ASK).token_ids
        assert engine._device._pools
        for options in ({}, dict(speculation="mtp")):  # OpenVINO has other code for several rows
            for pool in engine._device._pools.values():
                pool.blocks[:] = np.nan
            assert engine.generate(IMAGES[1], **ASK | options).token_ids == expected


@pytest.mark.parametrize("name", ["glm-ocr", "jina-ocr"])
def test_a_decode_step_is_one_call(artifact, name, monkeypatch):
    calls, infer = [], ov.InferRequest.start_async
    monkeypatch.setattr(
        ov.InferRequest, "start_async", lambda *given, **named: calls.append(infer(*given, **named))
    )
    with Engine.load(artifact(name), "openvino") as engine:
        engine.generate(prompt="Read", speculation="off", **ASK)
        before = len(calls)
        for program in ("decode", "verify_4", "verify", "lanes"):
            engine._device.run(program)
        assert len(calls) == before + 4


@pytest.mark.parametrize("bf16", [True, False])
def test_no_matrix_is_widened_or_held_by_two_models(artifact, bf16, home, lowered, monkeypatch):
    if bf16 and not library.has_bf16():
        pytest.skip("this processor has no bf16")
    monkeypatch.setattr(library, "has_bf16", lambda: bf16)
    with Engine.load(artifact("glm-ocr", dtype="bf16"), "openvino", kernels="tensorrt") as engine:
        engine.generate(IMAGES, speculation="mtp", **ASK)
        engine.generate(IMAGES[0], speculation="mtp", **ASK)
        device = engine._device
        loaded = len(device._models)
        packers = Counter(
            name for model in device._groups for name in set().union(*(b[0].packed for b in model))
        )
        assert set(packers.values()) == {1}
        assert all(
            array.dtype == library.DTYPES[engine.artifact.specs[name].dtype]
            for name, array in device._arrays.items()
            if name not in device.buffers
        )
        for runner in device._models.values():
            for node in runner.model.get_runtime_model().get_ordered_ops():
                if node.get_rt_info()["layerType"].astype(str) == "FullyConnected":
                    assert node.get_input_element_type(1) == ov.Type.bf16
    assert len(lowered) == loaded > 1


IN_FLOAT32 = """
import sys
from oar_runtime import Engine
from oar_runtime.devices.openvino import library

library.has_bf16 = lambda: False
with Engine.load(sys.argv[1], "openvino", kernels="tensorrt", threads=1) as engine:
    engine.generate(prompt="Read", max_new_tokens=3, speculation="mtp")
"""


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp16", marks=slow)])
def test_float32_steps_read_their_weights_in_16_bits(artifact, dtype):
    """Only oneDNN's log shows a weight as it was repacked."""
    command = [sys.executable, "-c", IN_FLOAT32, artifact("glm-ocr", dtype=dtype)]
    log = subprocess.check_output(
        command, env=environment() | {"ONEDNN_VERBOSE": "profile_create"}, text=True
    )
    assert set(re.findall(r"cpu,inner_product,.* wei:(\w+)", log)) == {dtype.replace("fp", "f")}


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_steps_multiply_by_packed_weights_and_the_tower_by_the_files(artifact, dtype):
    """From two rows on, a weight that is not packed costs several times as much."""
    with Engine.load(artifact("glm-ocr", dtype=dtype), "openvino", kernels="tensorrt") as engine:
        for program in ("vision", "decode", "verify_4", "verify", "lanes", "draft", "lanes_draft"):
            parts = [part for part in engine._device._parts[program] if isinstance(part, Subgraph)]
            in_file = [
                view for part in parts for view in part.inputs if engine.artifact.is_whole_weight(view)
            ]
            assert any(part.packed for part in parts) == (not in_file) == (program != "vision"), program


@pytest.mark.parametrize("bf16", [True, False])
def test_the_files_copy_of_the_packed_weights_does_not_stay_in_memory(artifact, bf16, monkeypatch, tmp_path):
    if bf16 and not library.has_bf16():
        pytest.skip("this processor has no bf16")
    monkeypatch.setattr(library, "has_bf16", lambda: bf16)
    folder = shutil.copytree(artifact("glm-ocr", dtype="bf16"), tmp_path / "mapped by no other test")
    with Engine.load(folder, "openvino", kernels="tensorrt") as engine:
        for _ in range(1 if bf16 else 2):  # in float32, every prefill reads the file
            engine.generate(prompt="Read", max_new_tokens=2, speculation="off")
        maps = Path("/proc/self/smaps").read_text()
    resident = re.findall(rf"{re.escape(str(folder / WEIGHTS))}\n.*?^Rss: +(\d+) kB", maps, re.S | re.M)
    assert resident and 1024 * sum(map(int, resident)) < (folder / WEIGHTS).stat().st_size / 4


@pytest.mark.parametrize("kernels", ["auto", "tensorrt"])
def test_no_residual_is_rounded(artifact, kernels, home, lowered):
    if not library.has_bf16():
        pytest.skip("this processor has no bf16")
    read(artifact("granite-docling", dtype="bf16"), kernels=kernels)
    tower, decoder = sorted(
        lowered, key=lambda model: "MVN" not in map(ov.Node.get_type_name, model.get_ops())
    )
    sums = [node for node in decoder.get_ops() if node.get_type_name() == "Add"]
    assert {node.get_element_type().get_type_name() for node in sums} == {"f32"}
    normed = [
        node.input_value(0).get_node() for node in tower.get_ordered_ops() if node.get_type_name() == "MVN"
    ]
    assert {node.get_type_name() for node in normed[1:]} == {"Add"}  # with no `Convert` from bf16


@slow
def test_memory_levels_off_over_pages_of_different_sizes(artifact):
    rng, resident = np.random.default_rng(0), []
    folder = artifact("glm-ocr", dtype="bf16", max_image_tokens=1024, max_context=2048)
    with Engine.load(folder, "openvino") as engine:
        for seed in range(200):
            engine.generate(noise_image(*rng.integers(100, 900, 2).tolist(), seed), max_new_tokens=4)
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    assert max(resident[150:]) - max(resident[:60]) < 60e6


def read(folder, kernels="tensorrt", **keywords):
    with Engine.load(folder, "openvino", kernels=kernels, **keywords) as engine:
        return engine.generate(IMAGES[1], speculation="off", **ASK).logprobs


@pytest.mark.parametrize("flags", [{}, dict(dtype="bf16")], ids=str)
def test_the_cache_is_used_holds_no_weights_and_is_rebuilt_when_damaged(artifact, flags, home, lowered):
    folder = artifact("glm-ocr", **flags)
    expected, built = read(folder), len(cacheable(lowered))
    assert read(folder) == expected and read(folder, threads=2) and len(cacheable(lowered)) == built > 0
    files = sorted(runtime_cache_folder().iterdir())
    assert {entry.path: entry.description for entry in entries()} == dict.fromkeys(
        files, "model for openvino"
    )
    with Engine.load(folder, "openvino", kernels="tensorrt") as engine:
        packed = {name for model in engine._device._groups for branch in model for name in branch[0].packed}
        starts = [engine.artifact.weights[name].map().tobytes()[-64:] for name in packed]
    assert not [start for start in starts if any(start) for path in files if start in path.read_bytes()]

    for damage in (
        lambda data: data[: len(data) // 2],
        lambda data: data[:200] + b"?" + data[201:],
        lambda _: b"",
    ):
        for path in files:
            path.write_bytes(damage(path.read_bytes()))
        lowered.clear()
        assert read(folder) == expected and len(cacheable(lowered)) == built


def test_the_decode_step_is_compiled_once_while_the_tower_runs(artifact, home, monkeypatch):
    threads, build = [], Lowering.model

    def lower(*given):
        if attends(model := build(*given)):
            threads.append(threading.current_thread())
        return model

    monkeypatch.setattr(Lowering, "model", lower)
    with Engine.load(artifact("granite-docling"), "openvino") as engine:
        for image in IMAGES:
            engine.generate(image, **ASK)
    (thread,) = threads
    assert thread is not threading.current_thread() and not thread.is_alive()


def test_the_kv_cache_is_read_and_written_by_row_and_attended_to_in_place(artifact):
    with Engine.load(artifact("glm-ocr"), "openvino", lanes=3) as engine:
        device = engine._device
        name, pool = next(iter(device._pools.items()))
        rows = np.random.default_rng(0).random((40, *device.buffers[name].shape[1:]), np.float32)
        device.write(name, rows, 29)
        np.testing.assert_array_equal(device.read(name, 30, 39), rows[10:])
        engine.generate(IMAGES, **ASK)
        assert not pool.blocks[pool.first_spare :].any()


def test_no_copy_of_a_long_prompts_kv_cache_outlives_its_prefill(artifact):
    with Engine.load(artifact("glm-ocr"), "openvino") as engine:
        device = engine._device
        engine.generate(prompt="x" * 3 * device.buffers["prefill.tokens"].shape[0], max_new_tokens=2)
        row = device.buffers[next(iter(device._pools))].shape[1:]
        shapes = [
            tuple(each.shape) for runner in device._models.values() for each in runner._tensors.values()
        ]
        assert {shape[0] for shape in shapes if shape[1:] == row} == {0}


def test_another_release_of_openvino_is_named(artifact, monkeypatch):
    build = ov.op._PagedAttentionExtension
    monkeypatch.setattr(ov.op, "_PagedAttentionExtension", lambda inputs: build(inputs[:-1]))
    with pytest.raises(DeviceError, match=r"another PagedAttention.*oar-trt\[cpu\]"):
        read(artifact("glm-ocr"))


def test_attention_whose_answer_nobody_reads_still_writes_the_cache(artifact):
    """In a batch, DFlash caches the target's features in a pass of its own."""
    caches = []
    for device in ("cpu", "openvino"):
        with Engine.load(artifact("hunyuan-ocr"), device, lanes=3) as engine:
            first, *_ = engine.generate(IMAGES, speculation="dflash", **ASK)
            names = [name for name in engine._device.buffers if name.endswith(".keys")]
            rows = first.stats.prompt_tokens + len(first.token_ids) - 4
            caches.append(np.concatenate([engine._device.read(name, rows).ravel() for name in names]))
    np.testing.assert_allclose(*caches, atol=1e-3)


def test_a_cache_that_cannot_be_written_is_a_warning(artifact, tmp_path, monkeypatch, caplog):
    expected = read(folder := artifact("glm-ocr"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("OAR_HOME", str(tmp_path / "file"))
    assert read(folder) == expected and "Set OAR_HOME" in caplog.text


def test_two_processes_fill_one_cache_at_once(artifact, home, lowered):
    folder = artifact("glm-ocr", dtype="bf16")
    command = [sys.executable, "-m", "oar_runtime", "ocr", f"--engine={folder}", "--device=openvino", PAGE]
    command += ["--max-new-tokens=8", "--speculation=off"]
    both = [subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) for _ in range(2)]
    assert len({process.communicate()[0] for process in both}) == 1 and not any(
        each.returncode for each in both
    )
    assert read(folder, "fused") and not lowered


WATCHED = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "os.fork"):
        print("tried", event, file=sys.stderr)
        raise OSError(event)

sys.addaudithook(refuse)
from oar_runtime import Engine

with Engine.load(sys.argv[1], "openvino") as engine:
    assert [page.error for page in engine.parse(sys.argv[2], max_new_tokens=4)] == [None]
assert not [name for name in sys.modules if "telemetry" in name or "ovc" in name]
"""


def test_a_whole_parse_opens_no_connection_and_leaves_no_id_file(artifact, tmp_path):
    """OpenVINO's telemetry keeps quiet where it sees a CI system's variables, so there are none."""
    (home := tmp_path / "user").mkdir()
    names = ("PYTHONPATH", "OAR_HOME", "PATH")
    env = {name: environment()[name] for name in names} | {"HOME": str(home)}
    command = [sys.executable, "-c", WATCHED, artifact("glm-ocr", dtype="bf16"), PAGE]
    finished = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr, list(home.iterdir())) == (0, "", [])


def test_auto_takes_it_when_installed_and_otherwise_says_once_how_to(artifact, monkeypatch, caplog):
    def chosen():
        with Engine.load(artifact("glm-ocr")) as engine:
            return engine.device

    devices._suggest_openvino.cache_clear()
    assert chosen() == "openvino" and "oar-trt[cpu]" not in caplog.text
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert chosen() == chosen() == "cpu" and caplog.text.count("oar-trt[cpu]") == 1
    monkeypatch.setitem(sys.modules, "oar_runtime.devices.openvino.device", None)
    assert_one_error(
        oar_run("ocr", "--engine", artifact("glm-ocr"), "--device=openvino", PAGE), "oar-trt[cpu]"
    )


def test_a_failure_in_openvino_is_a_device_error(artifact, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Exception from src/a.cpp:1:\nFailed to allocate 9 bytes of memory\n")

    monkeypatch.setattr(ov.InferRequest, "wait", fail)
    with pytest.raises(
        DeviceError, match=r"vision program: Failed to allocate 9 bytes of memory\. .*--device cpu"
    ):
        read(artifact("glm-ocr"))


@pytest.mark.parametrize("threads", [1, 2])
def test_an_error_inside_a_model_is_raised_and_the_request_lives_on(threads):
    x, y = (op.parameter([-1], np.float32) for _ in range(2))
    model = core().compile_model(ov.Model([op.add(x, y)], [x, y]), "CPU", {"INFERENCE_NUM_THREADS": threads})
    request = model.create_infer_request()

    def add(*sizes):
        request.set_input_tensors({i: as_tensor(np.ones(size, np.float32)) for i, size in enumerate(sizes)})
        library.infer(request)
        return as_array(request.get_output_tensor(0)).tolist()

    assert add(2, 2) == [2, 2]
    with pytest.raises(RuntimeError):
        add(3, 4)
    assert add(3, 3) == [2, 2, 2]


def test_threads_reach_every_model_and_bad_ones_are_refused(artifact):
    for threads in range(1, min(2, len(os.sched_getaffinity(0))) + 1):
        with Engine.load(artifact("glm-ocr"), "openvino", threads=threads) as engine:
            engine.generate(IMAGES[1], max_new_tokens=2)
            models = [runner.model for runner in engine._device._models.values()]
            assert {model.get_property("INFERENCE_NUM_THREADS") for model in models} == {threads}
    for threads in (0, -1, 1.5, True, 10**6):
        with pytest.raises(InputError, match="threads must be a whole number"):
            Engine.load(artifact("glm-ocr"), "openvino", threads=threads)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("0::/seen/from/the/host", {"cpu.max": "200000 100000"}, 2),
        (
            "4:cpu,cpuacct:/a\n3:memory:/",
            {"cpu/a/cpu.cfs_quota_us": "500000", "cpu/a/cpu.cfs_period_us": "100000"},
            5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_the_default_threads_keep_to_the_cgroup(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert default_threads(tmp_path) == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert default_threads(tmp_path) == min(2, expected)
