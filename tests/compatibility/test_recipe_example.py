"""The manual's example of a recipe, as released and as it stands, in a package of someone else's."""

import re
from pathlib import Path

import pytest

from oar_runtime import Engine
from oar_runtime.recipe import GROUP, recipes
from tests.support.commands import ROOT

PAGE = (ROOT / "docs" / "adding-a-model.md").read_text("utf-8")
NETWORKS = {
    "released_example": Path(__file__).with_name("released_network.py").read_text("utf-8"),
    "current_example": re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1],
}
DECLARATION = """
from dataclasses import replace
from oar_recipes.mineru import PRO_2605

RECIPE = replace(
    PRO_2605, name=__name__, repo="someone/example", modelscope_repo=None, aliases=(),
    network=f"{__name__}.network:load",
)
"""


@pytest.fixture(params=NETWORKS)
def example(request, tmp_path, monkeypatch):
    """Installs a package whose recipe has the example as its network, and gives the recipe's name."""
    name = request.param
    files = {
        f"{name}/__init__.py": DECLARATION,
        f"{name}/network.py": NETWORKS[name],
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/entry_points.txt": f"[{GROUP}]\n{name} = {name}:RECIPE\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    recipes.cache_clear()
    yield name
    recipes.cache_clear()


def read(folder):
    with Engine.load(folder, "cpu") as engine:
        result = engine.generate(ROOT / "examples" / "page.png", max_new_tokens=8)
    return list(result.token_ids), list(result.logprobs)


def test_the_example_builds_and_generates_what_our_own_recipe_does(example, artifact):
    tokens, logprobs = read(artifact("mineru", recipe=example))
    assert len(tokens) == 8 and (tokens, logprobs) == read(artifact("mineru"))
