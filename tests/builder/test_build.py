"""`oar-build` as its users meet it."""

import errno
import json
import resource
import shutil
import signal
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import safetensors.numpy

from oar_builder.artifact import compile as compiler
from oar_runtime import ArtifactError, Engine
from oar_runtime.artifact import Artifact
from tests.support.checkpoints import random_tensor
from tests.support.commands import assert_one_error, environment, oar_build, python
from tests.support.glm_ocr import glm_config, glm_shapes, write_glm
from tests.support.oracle import noise_image

FLAGS = ["--max-context", "256", "--target", "sm89"]
NORM = "model.language_model.norm.weight"
pytestmark = pytest.mark.usefixtures("compile_once")


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("glm-ocr"), tmp_path / "my model é")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "engines" / "out"


def build(model, out, *flags):
    return oar_build("engine", "--model", model, "--output", out, *FLAGS, *flags)


def command(model, out):
    return ["-m", "oar_builder", "engine", "--model", model, "--output", out, *FLAGS]


def leftovers(out):
    return [path.name for path in out.parent.glob("*") if path.suffix != ".lock"]


def tokens(folder):
    with Engine.load(folder, "cpu") as engine:
        return engine.generate(noise_image(90, 60), max_new_tokens=8).token_ids


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def test_build_inspect_and_verify(model, out):
    result = build(model, out)
    assert (result.exit_code, result.stdout) == (0, f"{out}\n") and "Compiling engine 1 of" in result.stderr
    assert "Compiling" not in build(model, out).stderr

    summary = json.loads(oar_build("inspect", out, "--json").stdout)
    assert summary["limits"] == {"max_context": 256, "max_image_tokens": 192, "prefill_chunk": 256}
    assert (summary["dtype"], summary["targets"]) == ("bf16", ["sm89"])
    assert {"vision", "prefill", "decode", "verify", "draft"} <= set(summary["programs"])
    decode = summary["programs"]["decode"]
    assert decode["launches"] == sum(decode["kernels"].values()) and decode["kernels"]["attention"] == 3
    shapes = glm_shapes(glm_config(True))
    read = [
        name for name in shapes if not any(part in name for part in ("visual", "layers.3.", "embed_tokens"))
    ]
    padding = (352 - 347) * 72 + 3 * 3 * (112 - 104) * 72  # of the head, and of each layer's MLP
    matrices = sum(np.prod(shapes[name]) for name in read) + padding
    assert decode["weight_bytes"] == 2 * matrices + 2 * 72 + 3 * 2 * 16 * 4
    assert "decode" in oar_build("inspect", out).stdout

    assert oar_build("verify", out).exit_code == 0
    assert set(safetensors.numpy.load_file(out / "weights.safetensors")) == set(Artifact.open(out).weights)
    shutil.rmtree(model)
    assert tokens(shutil.move(out, out.with_name("moved")))


def test_models_lists_each_recipe():
    listed = {row["name"]: row for row in json.loads(oar_build("models", "--json").stdout)}
    assert listed["GLM-OCR"].keys() >= {"name", "repo", "tasks", "speculation", "verified", "licence"}
    assert "mtp" in listed["GLM-OCR"]["speculation"]
    assert all(name in oar_build("models").stdout for name in listed)


@pytest.mark.parametrize("form", ["fp32", "fp16", "sharded", "saved on Windows"])
def test_other_forms_of_a_checkpoint_give_the_same_tokens(artifact, model, out, form):
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    if form == "sharded":
        (model / "model.safetensors").unlink()
        places = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
        for shard in set(places.values()):
            safetensors.numpy.save_file(
                {k: v for k, v in tensors.items() if places[k] == shard}, model / shard
            )
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    elif form == "saved on Windows":
        for name, encoding in (
            ("config", "utf-8-sig"),
            ("preprocessor_config", "utf-16"),
            ("tokenizer", "utf-8-sig"),
        ):
            path = model / f"{name}.json"
            path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    else:
        converted = {name: array.astype(form.replace("fp", "float")) for name, array in tensors.items()}
        safetensors.numpy.save_file(converted, model / "model.safetensors", {"format": "pt"})
    assert build(model, out).exit_code == 0
    assert tokens(out) == tokens(artifact("glm-ocr"))


def with_shapes(change):
    shapes = glm_shapes(glm_config(True))
    change(shapes)
    return lambda model: write_glm(model, shapes=shapes)


def with_value(value):
    return lambda model: write_glm(
        model, tensor=lambda name, shape: random_tensor(name, shape) * (value if name == NORM else 1)
    )


def narrow_tower(model):
    config = glm_config(True)
    config["vision_config"]["out_hidden_size"] = 40
    write_glm(model, config=config)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


DAMAGE = {
    "no weights": (lambda model: (model / "model.safetensors").unlink(), "has no model.safetensors"),
    "no tokenizer": (lambda model: (model / "tokenizer.json").unlink(), "has no tokenizer.json"),
    "no config": (lambda model: (model / "config.json").unlink(), "has no config.json"),
    "truncated": (lambda model: truncate(model / "model.safetensors"), "truncated or damaged"),
    "empty": (lambda model: (model / "model.safetensors").write_bytes(b""), "truncated or damaged"),
    "pointer": (
        lambda model: (model / "model.safetensors").write_text("version https://git-lfs.x"),
        "git lfs pull",
    ),
    "cut config": (lambda model: truncate(model / "config.json"), "not valid JSON"),
    "cut tokenizer": (lambda model: truncate(model / "tokenizer.json"), "not a valid tokenizer"),
    "missing key": (
        lambda model: edit_json(
            model / "config.json", lambda config: config["text_config"].pop("hidden_size")
        ),
        "has no text_config.hidden_size",
    ),
    "other activation": (
        lambda model: edit_json(
            model / "config.json", lambda config: config["text_config"].update(hidden_act="relu")
        ),
        'text_config.hidden_act to "relu"',
    ),
    "other model": (
        lambda model: edit_json(model / "config.json", lambda config: config.update(model_type="bert")),
        "--recipe",
    ),
    "missing tensor": (with_shapes(lambda shapes: shapes.pop(NORM)), f"has no tensor {NORM}"),
    "wrong shape": (with_shapes(lambda shapes: shapes.update({NORM: (71,)})), f"{NORM} has the shape [71]"),
    "unknown tensor": (
        with_shapes(lambda shapes: shapes.update({"extra.bias": (3,)})),
        "not know: extra.bias",
    ),
    "NaN": (with_value(np.nan), f"{NORM} holds NaN"),
    "too large": (with_value(1e6), "too large for fp16"),
    "narrow tower": (narrow_tower, "GlmOcrTower makes rows of width 40"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_gets_one_clear_message(model, out, damage):
    spoil, phrase = DAMAGE[damage]
    spoil(model)
    assert_one_error(build(model, out, "--dtype", "fp16"), phrase)
    assert not leftovers(out)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--model", "glm-orc"], "Did you mean GLM-OCR?"),
        (["--model", "./nowhere/at/all"], "no model or folder"),
        (["--recipe", "granit"], "Did you mean granite-docling"),
        (["--revision", "main"], "Leave out --revision"),
        (["--max-image-tokens", "256"], "leave no room"),
        (["--max-context", "200000"], "131072"),
        (["--target", "sm90"], "--backend tensorrt"),
        (["--target", "ampere"], "Write it as sm89"),
        (["--backend", "tensorrt"], "pip install 'oar-trt[tensorrt]'"),
    ],
)
def test_a_bad_flag_gets_one_clear_message(model, out, flags, phrase, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert_one_error(build(model, out, *flags), phrase)


def test_the_wrong_recipe_is_named_as_the_cause(model, out):
    assert "is that of GLM-OCR, not of OvisOCR2" in build(model, out, "--recipe", "OvisOCR2").stderr


def test_a_chat_template_that_differs_only_warns_and_runs_in_a_sandbox(model, tmp_path):
    same = (
        "[gMASK]<sop><|user|>\n<|begin_of_image|><|image|><|end_of_image|>{{ messages[0].content[1].text }}"
    )
    templates = {
        same + "<|assistant|>{{ '\\n' }}": None,
        same + "/nothink": "gives the prompt",
        "{{ ''.__class__.__mro__ }}": "could not be rendered",
    }
    for i, (template, warning) in enumerate(templates.items()):
        (model / "chat_template.jinja").write_text(template)
        result = build(model, tmp_path / str(i))
        assert result.exit_code == 0 and (
            warning in result.stderr if warning else "warning" not in result.stderr
        )


def test_a_full_disk_is_named_beforehand_or_midway(model, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
        assert_one_error(build(model, out), "too full", "--output")

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(compiler, "compile_kernels", full)
    assert_one_error(build(model, out), "the disk is full")

    def limit_files():  # here the operating system itself refuses the write
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert_one_error(python(*command(model, out), preexec_fn=limit_files), "the disk is full")
    assert not leftovers(out)


def test_a_killed_build_leaves_no_artifact_and_two_at_once_are_safe(model, out):
    def start():
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        return subprocess.Popen([sys.executable, *map(str, command(model, out))], env=environment(), **pipes)

    with start() as doomed:
        next(line for line in doomed.stderr if "Compiling engine 3" in line)
        doomed.send_signal(signal.SIGKILL)
    assert not out.exists()

    rivals = [start(), start()]
    logs = [rival.communicate()[1] for rival in rivals]
    assert [rival.returncode for rival in rivals] == [0, 0]
    assert sum("Compiling engine 1 " in log for log in logs) == 1
    assert leftovers(out) == ["out"] and oar_build("verify", out).exit_code == 0


def test_nothing_of_the_users_is_replaced(model, out):
    assert_one_error(build(model, model), "not a readable artifact")
    out.mkdir(parents=True)
    assert build(model, out).exit_code == 0
    assert_one_error(build(model, out, "--dtype", "fp16"), "different build", "--force")
    (out / "notes.txt").touch()
    assert_one_error(build(model, out, "--dtype", "fp16", "--force"), "would delete notes.txt")
    (out / "notes.txt").unlink()
    assert build(model, out, "--dtype", "fp16", "--force").exit_code == 0
    assert Artifact.open(out).manifest.dtype == "fp16" and leftovers(out) == ["out"]


def test_the_cache_is_keyed_on_the_contents(model, tmp_path, monkeypatch):
    monkeypatch.setenv("OAR_HOME", str(tmp_path / "home"))

    def cached(folder):
        return oar_build("engine", "--model", folder, *FLAGS).stdout.strip()

    first = cached(model)
    assert first.startswith(str(tmp_path / "home" / "engines" / "glm-ocr-"))
    assert cached(shutil.copytree(model, tmp_path / "copy")) == first
    with_value(2)(model)
    assert cached(model) != first


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda folder: truncate(folder / "weights.safetensors"), "weights.safetensors has"),
        (lambda folder: next(folder.glob("engines/*.plan")).unlink(), ".plan is missing"),
        (lambda folder: truncate(folder / "manifest.json"), "manifest.json is damaged"),
        (
            lambda folder: edit_json(folder / "manifest.json", lambda data: data.update(dtype="fp16")),
            "checksum",
        ),
        (
            lambda folder: edit_json(folder / "manifest.json", lambda data: data.update(format=2)),
            "Upgrade oar-trt",
        ),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_artifact_is_refused_by_name(artifact, tmp_path, damage, phrase):
    folder = shutil.copytree(artifact("glm-ocr"), tmp_path / "copy")
    damage(folder)
    assert_one_error(oar_build("verify", folder), phrase)
    with pytest.raises(ArtifactError, match=phrase):
        Engine.load(folder, "cpu")


def test_verify_finds_one_flipped_bit_in_the_weights(artifact, tmp_path):
    folder = shutil.copytree(artifact("glm-ocr"), tmp_path / "copy")
    data = bytearray((folder / "weights.safetensors").read_bytes())
    data[-9] ^= 1
    (folder / "weights.safetensors").write_bytes(data)
    assert_one_error(oar_build("verify", folder), "weights.safetensors has the wrong checksum", "--force")
