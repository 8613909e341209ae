"""What the manual names exists. `make docs` checks the links between its pages."""

import pkgutil
import re
import tomllib

import pytest

import oar_runtime
from oar_runtime import compat
from oar_runtime.recipe import recipes
from tests.compatibility import surface
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXTS = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in PAGES}


def mentions(pattern):
    found = {(page, match) for page, text in TEXTS.items() for match in re.findall(pattern, text)}
    assert found, "The pattern no longer matches anything."
    return sorted(found)


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_repository_path_exists():
    folders = r"builder|runtime|recipes|plugins_cu|tests|tools|docs|examples|\.github|\.ci"
    paths = mentions(rf"(?<![\w/.])(?:{folders})/(?:[\w./-]*[\w/])?")
    assert not [(page, path) for page, path in paths if not (ROOT / path).exists()]


def test_every_dotted_name_exists():
    names = mentions(r"\boar_(?:runtime|builder|recipes|plugins)(?:\.\w+)+")
    assert not [(page, name) for page, name in names if not resolves(name)]


def test_only_the_changelog_has_an_old_import_path():
    names = mentions(r"\boar_(?:runtime|builder|recipes)(?:\.\w+)+")
    assert all(resolves(package) for package in ("oar_builder", "oar_recipes"))  # which adds their aliases
    old = tuple(f"{alias.replace(':', '.')}." for alias in compat._aliases)
    assert {page for page, name in names if f"{name}.".startswith(old)} == {"CHANGELOG.md"}


def test_every_member_of_engine_exists():
    names = mentions(r"(?<![\w/-])[Ee]ngine\.(?!(?:sh|py)\b)([a-z_]+)")
    assert not [(page, name) for page, name in names if not hasattr(oar_runtime.Engine, name)]


def test_every_flag_in_a_command_belongs_to_that_command():
    known = set(surface.flags())
    commands = mentions(r"(oar-(?:run|build) (?:cache )?[a-z]+) ([^`#\n]*)")
    used = {f"{command} {flag}" for _, (command, rest) in commands for flag in re.findall(r"--[\w-]+", rest)}
    assert used and not used - known


def test_install_hints_name_an_extra_and_need_no_checkout():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    """The first install, from a clone, is the exception: it goes on to `&& oar-run`."""
    hints = {hint for _, hint in mentions(r"pip install '?(\S*\[\w+\])(?!' && oar-run)")}
    assert hints <= {f"{project['name']}[{extra}]" for extra in project["optional-dependencies"]}


def test_the_readme_links_to_headings_that_exist():
    """MkDocs does not read the README."""
    for page, anchor in re.findall(r"\]\((docs/[^)#]+)#([^)]+)\)", TEXTS["README.md"]):
        headings = re.findall(r"^#+ (.*)", TEXTS[page], re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_has_every_export():
    listed = set(re.findall(r"^::: oar_runtime\.(\w+)$", TEXTS["docs/api.md"], re.MULTILINE))
    assert {"documents", "options"} <= listed
    exports = {name for name in oar_runtime.__all__ if not name.startswith("_")}
    assert exports <= listed | set(pkgutil.resolve_name("oar_runtime.documents").__all__)


def status_rows():
    lines = [line for line in TEXTS["docs/status.md"].splitlines() if line.startswith("|")][2:]
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines]
    return [(name, real, oracle) for names, real, oracle, _ in rows for name in names.split(", ")]


def test_the_status_table_lists_each_recipe_once():
    assert sorted(name for name, *_ in status_rows()) == sorted(recipe.name for recipe in recipes())


@pytest.mark.parametrize("recipe", recipes(), ids=lambda recipe: recipe.name)
def test_the_status_table_agrees_with_the_recipe(recipe):
    weights, oracle = re.match(r"(real|random) weights against (.*?),? on the CPU", recipe.verified).groups()
    assert (recipe.name, "yes" if weights == "real" else "no", oracle) in status_rows()
