import hashlib
import runpy

import pytest

from oar_runtime.recipe import find_recipe, recipes
from tests.support.commands import ROOT, python
from tests.support.glm_ocr import glm_config, glm_shapes


def test_the_fixture_has_every_published_tensor():
    """The digest is of the published checkpoint's 526 names and shapes, sorted."""
    listing = repr(sorted(glm_shapes(glm_config(small=False)).items()))
    assert hashlib.sha256(listing.encode()).hexdigest().startswith("78424aa0a50ebca1766557ed70aa4a97")


@pytest.mark.slow
def test_the_flagship_at_its_published_size():
    """The build's time is left to the tool: only what can be counted is asserted here."""
    finished = python(ROOT / "tools" / "full_size.py", "glm-ocr")
    name, _, peak, *counts, _ = (cell.strip() for cell in finished.stdout.splitlines()[-1].split("|")[1:8])
    assert (name, *counts) == ("GLM-OCR", "136 of 160", "88", "1,164 MB")
    assert float(peak.split()[0]) <= 4


def test_the_tool_covers_every_recipe():
    targets = runpy.run_path(ROOT / "tools" / "full_size.py")["TARGETS"].values()
    assert {find_recipe(target.recipe).name for target in targets} == {recipe.name for recipe in recipes()}
