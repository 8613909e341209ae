"""An installed copy does the main job, away from the checkout and with only its declared dependencies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from oar_runtime import Engine
from tests.support.commands import ROOT
from tests.support.documents import make_pdf
from tests.support.pp_doclayout import write_detector

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]

FOLDERS = ("plugins_cu", "runtime", "builder", "recipes")
INSTALLED = """
import importlib.util, json, pathlib, oar_runtime
extras = [name for name in ("torch", "transformers", "onnx", "fastapi", "ray") if importlib.util.find_spec(name)]
print(json.dumps([str(pathlib.Path(oar_runtime.__file__).parents[1]), extras]))
"""


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    finished = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def wheel(scripts, folder):
    """From a clone, since setuptools would take in whatever an earlier build left in the checkout."""
    run("git", "clone", ROOT, "source", cwd=folder)
    run(scripts / "pip", "wheel", "--no-deps", "./source", cwd=folder)
    shutil.rmtree(folder / "source")
    (made,) = folder.glob("*.whl")
    return made


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_last_commit_builds_packs_and_parses(scripts, checkpoint, tmp_path, route):
    def installed(program, *arguments):
        return run(
            scripts / program, *arguments, cwd=tmp_path, OAR_HOME=str(tmp_path / "home"), HF_HUB_OFFLINE="1"
        )

    installed("pip", "uninstall", "--yes", "oar-trt")
    requirement = wheel(scripts, tmp_path) if route == "wheel" else f"git+{ROOT.as_uri()}"
    installed("pip", "install", "--no-compile", requirement)
    packages, extras = json.loads(installed("python", "-c", INSTALLED))
    assert Path(packages).is_relative_to(scripts.parent) and not extras
    sources = run("git", "ls-tree", "-r", "--name-only", "HEAD", *FOLDERS, cwd=ROOT).splitlines()
    assert [name for name in sources if not Path(packages, name.partition("/")[2]).is_file()] == []

    detector = checkpoint("pp-doclayout-v3", lambda folder: write_detector(folder, 3))
    flags = ("--layout", detector, "--dtype=fp32", "--max-context=1024", "--target=sm89")
    folder = installed("oar-build", "engine", "--model", checkpoint("glm-ocr"), *flags).strip()
    installed("oar-build", "pack", folder, "--output=model.oar")
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "report.pdf").write_bytes(make_pdf(["A page"]))
    flags = ("--engine=model.oar", "--device=cpu", "--max-new-tokens=4", "--format=json")
    page = json.loads(installed("oar-run", "parse", "report.pdf", *flags))
    with Engine.load(tmp_path / "model.oar", "cpu") as engine:
        (expected,) = engine.parse(tmp_path / "report.pdf", max_new_tokens=4)
    assert page["blocks"] and page["markdown"] == expected.markdown != ""
    assert json.loads(installed("oar-run", "doctor", "--device=cpu", "--json"))["ok"]
