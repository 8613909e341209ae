"""The build key changes with every file that can change an artifact."""

import json
import shutil
from pathlib import Path

import pytest

from oar_builder.artifact.code_digest import code_digest, source_files
from tests.support.commands import ROOT, python

FOLDERS = ("plugins_cu", "runtime", "builder", "recipes")
KEYS = """
import json, pathlib, sys
from oar_builder.build import Settings, build_key

keys = [build_key(Settings("GLM-OCR"))]
for path in map(pathlib.Path, sys.argv[1:]):
    path.write_text(path.read_text() + "\\n")
    keys.append(build_key(Settings("GLM-OCR")))
print(json.dumps(keys))
"""


def test_it_covers_every_source_file_at_any_depth():
    sources = {
        path
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".cu", ".cuh")
    }
    assert len(sources) > 250 and sources <= set(source_files())


def test_an_edit_to_any_kind_of_file_that_shapes_a_build_gives_a_new_key(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    names = (
        "windows.py",
        "oar_runtime/config.py",
        "program.py",
        "qwen2_vl.py",
        "glm_ocr/network.py",
        "mma.cuh",
    )
    edited = [path for name in names for path in tmp_path.rglob(name)]
    finished = python("-c", KEYS, *edited, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert len(set(json.loads(finished.stdout))) == len(edited) + 1 == 8


@pytest.mark.parametrize(
    ("module", "helper"),
    [("own_package.model.network", "own_package/shared/layers.py"), ("own_file", "layers.py")],
)
def test_it_covers_a_recipe_of_ones_own(tmp_path, monkeypatch, module, helper):
    for name in (f"{module.replace('.', '/')}.py", helper):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    before = code_digest(module)
    Path(tmp_path / helper).write_text("WIDTH = 2")
    assert code_digest(module) != before
