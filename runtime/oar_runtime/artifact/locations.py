"""Opens an artifact wherever it is: in a folder, in a pack, at a URL or in a hub repository."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import ArtifactError, InputError
from ..home import mark_used, packs_folder
from . import MANIFEST, Artifact, Manifest, file_digest
from .pack import BLOCK, SUFFIX, fill_once, reading, unpacked

_HUB = re.compile(
    r"(?P<scheme>hf://)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<file>.+))?"
)
SILENCE_SECONDS = 60


def open_artifact(location: str | os.PathLike[str], sha256: str | None = None) -> Artifact:
    """Opens an artifact. Only a string can name a remote one. `sha256` is a pack's; a URL must have it."""
    if isinstance(location, str):
        if re.match("https?://", location, re.IGNORECASE):
            return replace(Artifact.open(_from_url(location, sha256)), fetched=True)
        if (match := _HUB.fullmatch(location)) and (match["scheme"] or _can_only_be_a_repository(match)):
            return replace(_open_local(_from_hub(match), sha256), origin=None, fetched=True)
    return _open_local(Path(location).expanduser(), sha256)


def is_compiled(name: str) -> bool:
    """Whether it is a pack or an artifact's folder, where a model's name or checkpoint would also do."""
    path = Path(name).expanduser()
    return any(map(os.path.isfile, (path, path / MANIFEST)))


def _can_only_be_a_repository(match: re.Match[str]) -> bool:
    """A mistyped path should not become a download."""
    return not (match["file"] or match["repo"].endswith(SUFFIX) or os.path.lexists(match["owner"]))


def _open_local(path: Path, sha256: str | None) -> Artifact:
    if os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a name that is too long)
        if sha256 is not None:
            _compare(str(path), file_digest(path), _as_digest(sha256))
        return replace(Artifact.open(unpacked(path)), origin=path)
    artifact = Artifact.open(path)
    if sha256 is not None:
        raise InputError(f"A SHA-256 checks a pack, and {path} is a folder. Leave it out.")
    mark_used(path)
    return artifact


def _as_digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", str(text)):
        raise InputError(f"{text!r} is not a SHA-256. Give the 64 digits that `oar-build pack` printed.")
    return text.lower()


def _compare(title: str, found: str, expected: str) -> None:
    if found != expected:
        raise ArtifactError(
            f"{title} has the SHA-256 {found}, not {expected}. Check both with its publisher."
        )


def _from_url(location: str, sha256: str | None) -> Path:
    """Kept by digest, so a second load needs no network."""
    url, _, fragment = location.partition("#")
    title = re.sub(r"(?<=//)[^/]*@", "", url.partition("?")[0])  # a signed URL's secret stays out of logs
    given = [sha256] if sha256 is not None else []
    given += [fragment.removeprefix("sha256=")] if fragment else []
    if len(digests := set(map(_as_digest, given))) != 1:
        raise InputError(
            f"{title} needs one SHA-256, the one that `oar-build pack` printed. End the URL in #sha256=DIGEST."
        )
    (expected,) = digests

    def write(staging: Path) -> None:
        download = staging / ".download"
        _compare(title, _download(url, title, download), expected)
        with reading(download, title) as pack:
            pack.extract(staging)
        download.unlink()

    folder = packs_folder() / expected
    try:
        fill_once(folder, write)
    except OSError as error:
        raise ArtifactError(f"Cannot keep {title}: {error}. Set OAR_HOME to a writable folder.") from error
    return folder


def _download(url: str, title: str, path: Path) -> str:
    """Returns the SHA-256 of what came."""
    from http.client import HTTPException, InvalidURL
    from urllib.request import urlopen

    digest = hashlib.sha256()
    try:
        if urlsplit(url).username is not None:
            raise ValueError("a user name in the URL is not supported")
        with urlopen(url, timeout=SILENCE_SECONDS) as response, path.open("wb") as file:
            while block := response.read(BLOCK):
                digest.update(block)
                file.write(block)
            if response.length:
                raise ValueError(f"the connection closed {response.length} bytes early")
    except (OSError, ValueError, HTTPException) as error:
        reason = "the URL is malformed" if isinstance(error, InvalidURL) else error  # it quotes the URL
        raise ArtifactError(
            f"Could not download {title}: {reason}. Check the URL, the network and the free space in OAR_HOME."
        ) from error
    return digest.hexdigest()


def _from_hub(match: re.Match[str]) -> Path:
    """The named pack; else the repository itself, if it is an artifact; else its only pack."""
    from huggingface_hub import constants, hf_hub_download, list_repo_files, snapshot_download

    repo, revision = match["repo"], match["revision"]
    try:
        if match["file"]:
            return Path(hf_hub_download(repo, match["file"], revision=revision))
        try:
            names = list_repo_files(repo, revision=revision)
        except Exception:  # offline, or refused: what was downloaded earlier still serves
            if not (names := _cached_names(repo, revision)):
                raise
        if MANIFEST in names:
            path = Path(hf_hub_download(repo, MANIFEST, revision=revision))
            files = [MANIFEST, *Manifest.parse(path.read_bytes(), f"{repo}: {MANIFEST}").files]
            return Path(snapshot_download(repo, revision=path.parent.name, allow_patterns=files))
        if len(packs := sorted(name for name in names if name.endswith(SUFFIX))) == 1:
            return Path(hf_hub_download(repo, packs[0], revision=revision))
    except ArtifactError:
        raise
    except Exception as error:  # the client passes on whatever its HTTP library raises
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        reason = "it is not cached, and HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else lines[0][:200]
        local = "" if match["scheme"] else "does not exist here, and "
        raise ArtifactError(
            f"{match.string} {local}could not be had from Hugging Face: {reason.rstrip('.')}. "
            "Check the name, HF_TOKEN and the network."
        ) from error
    if packs:
        at = f"@{revision}" if revision else ""
        raise InputError(
            f"{repo} holds the packs {', '.join(packs)}. Name one, as hf://{repo}{at}/{packs[0]}."
        )
    raise ArtifactError(
        f"{repo} holds no compiled artifact. If it is a checkpoint, run `oar-build engine --model {repo}`."
    )


def _cached_names(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
    except OSError:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
