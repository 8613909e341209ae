"""Finds the recipe and the checkpoint for a model's name, repository or folder, and downloads what is needed."""

import errno
import logging
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from oar_runtime.artifact import MANIFEST
from oar_runtime.config import Config
from oar_runtime.errors import InputError, install_command
from oar_runtime.recipe import Recipe, find_recipe, recipes, unknown_model

from ..errors import BuildError
from . import INDEX, SINGLE_FILE, Checkpoint, draft_errors, weight_files

log = logging.getLogger("oar")

HUBS = ("huggingface", "modelscope")


@dataclass(frozen=True)
class Source:
    """Where a checkpoint is, and the recipe that builds it."""

    recipe: Recipe
    model: str  # a folder, or a repository on `hub`
    hub: str | None = None
    revision: str | None = None
    draft: str | None = None  # a folder, or "none", in place of the checkpoint's own

    @property
    def pinned(self) -> bool:
        """Whether the name alone fixes the contents, so that a finished build needs no download."""
        return self.hub is not None and re.fullmatch("[0-9a-f]{40}", self.revision or "") is not None

    def with_draft(self, draft: str | None) -> "Source":
        if draft is None or draft.lower() == "none":
            return replace(self, draft="none" if draft and self.recipe.draft_folder else None)
        if not self.recipe.draft_folder:
            raise InputError(f"{self.recipe.name} takes no separate draft model. Leave out --draft.")
        return replace(self, draft=str(Path(draft).expanduser().absolute()))

    def draft_digest(self) -> str | None:
        """What tells builds of one pinned checkpoint apart."""
        return self.draft if self.draft in (None, "none") else self._open_draft(Path(self.draft)).digest()

    def open(self, also: Sequence[str] = ()) -> Checkpoint:
        """Opens the checkpoint, after downloading it and the files in `also` if it is on a hub."""
        recipe = self.recipe
        repos = {recipe.repo.lower(), (recipe.modelscope_repo or recipe.repo).lower()}
        published = self.hub is not None and self.model.lower() in repos  # not someone's own copy
        subfolder = Path(recipe.subfolder or "") if published else Path()
        folder = self._fetch(subfolder, [*recipe.files, *recipe.optional_files, *also])
        checkpoint = Checkpoint(folder, recipe.files, recipe.optional_files)
        if self.draft is None and recipe.draft_folder:
            with draft_errors():
                folder = self._fetch(subfolder / recipe.draft_folder, ["config.json"])
            # The pinned commit has one, so there its absence means a partial download.
            if folder.exists() or (published and self.pinned and self.revision == recipe.revision):
                checkpoint.draft = self._open_draft(folder)
        elif self.draft not in (None, "none"):
            checkpoint.draft = self._open_draft(Path(self.draft))
        return checkpoint

    def _fetch(self, subfolder: Path, small_files: Sequence[str]) -> Path:
        """The folder with these files and its weights. Nothing else in the repository is downloaded."""
        if self.hub is None:
            return Path(self.model) / subfolder

        def fetch(hub: str, names: Sequence[str]) -> Path:
            paths = [(subfolder / name).as_posix() for name in names]
            return _download(hub, self.model, self.revision, paths) / subfolder

        return fetch(self.hub, weight_files(fetch(self.hub, [*small_files, INDEX])))

    @staticmethod
    def _open_draft(folder: Path) -> Checkpoint:
        with draft_errors():
            return Checkpoint(folder, ["config.json"])


def locate(model: str, recipe_name: str | None, hub: str, revision: str | None) -> Source:
    """Resolves `--model` to a Source. It downloads only the config of an unknown repository."""
    recipe = None
    if recipe_name is not None and (recipe := find_recipe(recipe_name)) is None:
        raise unknown_model(recipe_name)
    folder, named = Path(model).expanduser(), find_recipe(model)
    # A folder that merely shares a model's name, such as an earlier --output, does not hide the model.
    if model and os.path.isdir(folder) and (named is None or (folder / "config.json").exists()):  # noqa: PTH112
        if recipe and recipe.subfolder and (folder / recipe.subfolder / "config.json").is_file():
            folder /= recipe.subfolder  # a clone of the whole repository
        if recipe:
            _warn_of_another_model(folder, recipe)
        return Source(recipe or _identify(folder), str(folder.absolute()))
    if named:
        repo = named.modelscope_repo or named.repo if hub == "modelscope" else named.repo
        pin = named.revision if hub == "huggingface" else None  # the hubs' commits differ
        return Source(recipe or named, repo, hub, revision or pin)
    if os.path.isfile(folder):  # noqa: PTH113
        raise InputError(f"{model} is a file. Give the folder that holds {SINGLE_FILE} and config.json.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise unknown_model(model)
    config = _download(hub, model, revision, ["config.json", "chat_template.jinja"])
    commit = config.name if hub == "huggingface" else revision  # snapshots are kept by commit
    return Source(recipe or _identify(config), model, hub, commit)


def _identify(folder: Path) -> Recipe:
    if (folder / MANIFEST).is_file() and not (folder / "config.json").is_file():
        raise InputError(f"{folder} is compiled already. Pass it as --engine, or to `oar-build rebuild`.")
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json, so it is not a checkpoint. Download the whole model.")
    model_type = Config.read(folder / "config.json").get("model_type", None)
    matches = [recipe for recipe in recipes() if recipe.model_type == model_type]
    named = {pkgutil.resolve_name(recipe.recognizes)(folder) for recipe in matches if recipe.recognizes}
    matches = [recipe for recipe in matches if recipe.name in named] or matches
    if len(matches) != 1:
        raise InputError(
            f"config.json has the model_type {model_type!r}, which fits {len(matches) or 'no'} recipes. "
            f"Choose one with --recipe: {', '.join(recipe.name for recipe in matches or recipes())}."
        )
    return matches[0]


def _warn_of_another_model(folder: Path, recipe: Recipe) -> None:
    """The errors that follow would blame the checkpoint."""
    model_type = Config.read(folder / "config.json", optional=True).get("model_type", None)
    fitting = [other.name for other in recipes() if other.model_type == model_type]
    if fitting and model_type != recipe.model_type:
        log.warning(
            "config.json is that of %s, not of %s. Check --recipe.", " or ".join(fitting), recipe.name
        )


def _download(hub: str, repo: str, revision: str | None, files: Sequence[str]) -> Path:
    download = _client(hub)
    try:
        return Path(download(repo, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # the clients pass on whatever their HTTP libraries raise
        raise _explain(error, hub, repo, revision) from error


def _client(hub: str) -> Callable[..., Any]:
    if hub != "modelscope":
        import huggingface_hub

        return huggingface_hub.snapshot_download
    try:
        from modelscope import snapshot_download
    except ImportError as error:
        raise InputError(f"ModelScope needs its client. Run {install_command('modelscope')}.") from error
    return partial(snapshot_download, local_files_only=_offline())


def _offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")


def _explain(error: BaseException, hub: str, repo: str, revision: str | None) -> Exception:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    folder = "pass a folder that holds the checkpoint"

    # The hub's Rust downloader passes on the system's message with no errno, so only the text tells.
    if any(os.strerror(code) in str(cause) for cause in causes for code in (errno.ENOSPC, errno.EDQUOT)):
        cache = "MODELSCOPE_CACHE" if hub == "modelscope" else "HF_HOME"
        return BuildError(f"The disk filled up while downloading {repo}. Free some space, or move {cache}.")
    if _offline():
        return InputError(
            f"{repo} is not in the local cache, and HF_HUB_OFFLINE is set. Unset it, or {folder}."
        )
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return InputError(f"{repo} is gated. Accept its terms on its page, then set HF_TOKEN.")
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return InputError(f"{repo} has no revision {revision}. Pass another with --revision.")
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes) or 404 in statuses:
        return InputError(f"{unknown_model(repo)} If it is a private repository on {hub}, log in first.")
    if refused := statuses & {401, 403}:
        return InputError(
            f"{hub} refused access to {repo} (HTTP {refused.pop()}). Check HF_TOKEN, or {folder}."
        )
    reason = (str(causes[-1]).strip() or type(causes[-1]).__name__).splitlines()[0][:200]
    return InputError(f"Could not download {repo} from {hub}: {reason}. Check the network, or {folder}.")
