"""The shape of the source tree. import-linter holds the directions of imports."""

import ast
import re

from oar_runtime.recipe import recipes
from tests.support.commands import ROOT, python

PACKAGES = ("plugins_cu/oar_plugins", "runtime/oar_runtime", "builder/oar_builder", "recipes/oar_recipes")
MODULES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def test_no_folder_has_more_than_14_modules():
    assert max(len(list(path.parent.glob("*.py"))) for path in MODULES) <= 14


def test_every_module_has_a_docstring():
    assert not [path for path in MODULES if not ast.get_docstring(ast.parse(path.read_text("utf-8")))]


def test_only_the_recipes_name_a_model():
    """But for the tables of released import paths."""
    names = {re.split("[-_.0-9]", recipe.name.lower())[0] for recipe in recipes() if not recipe.is_detector}
    names |= {"doclayout", "doctags", "qwen"}
    tables = (ROOT / "runtime/oar_runtime/compat.py", ROOT / "builder/oar_builder/__init__.py")
    texts = {path: path.read_text("utf-8").lower() for path in MODULES if "oar_recipes" not in path.parts}
    assert not [
        (path, name) for path, text in texts.items() for name in names if name in text and path not in tables
    ]


def test_listing_the_models_imports_no_builder():
    script = "import sys; from oar_runtime.recipe import recipes; assert recipes() and 'oar_builder' not in sys.modules"
    assert python("-c", script).returncode == 0
