"""One document's files in an output folder, kept so that a rerun reads only what is missing.

report.md, report.json       the document, written when its last page is done
report.pages/oar-job.json    which input and settings the pages beside it come from
report.pages/page-0001.json  written after that page's pictures, so it marks the page as done
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image

from oar_runtime.documents.files import replacing, to_json, utf8, write_png, writing
from oar_runtime.documents.inputs.folders import JOB_FILE
from oar_runtime.documents.page import SCHEMA_VERSION, Page, PageJoiner
from oar_runtime.errors import InputError

_MAX_STEM_BYTES = 200  # file systems allow 255, and suffixes follow
_CLAIM_SECONDS = 5  # from taking a new folder's lock to writing whose it is, on a slow network disk


def stem_of(source: Path) -> str:
    """The name that a source's output files start with."""
    return os.fsencode(source.stem)[:_MAX_STEM_BYTES].decode("utf-8", "ignore") or "document"


class Store:
    """One document's saved pages. It holds a lock on their files until it is closed."""

    def __init__(self, output: Path, source: Path, settings: str) -> None:
        self._output, self._source = output, source
        self._job = {"source": str(source.resolve()), "sha256": _digest(source), "settings": settings}
        self._stale = True  # the saved pages come from another input or other settings
        with writing(output):
            self._claim()

    def close(self) -> None:
        self._lock.release()

    def load(self, number: int) -> Page | None:
        """The page as last saved from this input with these settings, failed or not."""
        if self._stale:
            return None
        try:
            page = Page.from_dict(_read_json(self._path(number, ".json")))
        except (InputError, KeyError, TypeError):
            return None
        page.source = str(self._source)  # the same file may be spelled another way this time
        return page

    def has_overlay(self, number: int) -> bool:
        return self._path(number, "-overlay.png").exists()

    def save_overlay(self, number: int, image: Image.Image) -> None:
        write_png(self._path(number, "-overlay.png"), image)

    def save(self, page: Page) -> None:
        if self._stale:  # not sooner: a run that fails to start must not cost the earlier results
            self._remove(self._markdown, self._json, *self._folder.glob("page-*"))
            self._write_job(self._job)
            self._stale = False
        elif self._path(page.number, ".json").exists():
            self._remove(*self._folder.glob(self._path(page.number, "[.-]*").name))
        page.save_pictures(self._output, self._folder.name)
        with replacing(self._path(page.number, ".json")) as file:
            file.write(utf8(to_json(page.to_dict()) + "\n"))

    def assemble(self, numbers: Sequence[int]) -> None:
        """Join saved pages into the document's two files, holding one page at a time."""
        with replacing(self._markdown) as markdown, replacing(self._json) as data:
            source, joiner = to_json(str(self._source)), PageJoiner()
            data.write(utf8(f'{{"schema_version": {SCHEMA_VERSION}, "source": {source}, "pages": ['))
            for index, number in enumerate(numbers):
                page = self.load(number)
                if page is None:
                    raise InputError(f"{self._path(number, '.json')} changed during the run. Run it again.")
                data.write(utf8((",\n" if index else "\n") + to_json(page.to_dict())))
                markdown.write(utf8(joiner.add(page.markdown)))
            data.write(b"\n]}\n")

    def _claim(self) -> None:
        """Take the input's stem as the name, or the stem and a hash of its path if that is another's."""
        stem = stem_of(self._source)
        tag = hashlib.sha256(os.fsencode(self._job["source"])).hexdigest()[:8]
        for name in (stem, f"{stem}-{tag}"):
            self._folder = self._output / f"{name}.pages"
            self._markdown, self._json = self._output / f"{name}.md", self._output / f"{name}.json"
            if not self._is_ours() or not self._acquire():
                continue
            if not self._is_ours():  # another run took it just before the lock
                self.close()
                continue
            saved = _read_json(self._folder / JOB_FILE)
            self._stale = any(saved.get(key) != self._job[key] for key in ("sha256", "settings"))
            self._write_job({**saved, "source": self._job["source"]})
            return
        raise InputError(f"{self._markdown} belongs to something else. Move it, or choose another --output.")

    def _is_ours(self) -> bool:
        if not (self._folder / JOB_FILE).exists():  # files that we did not write are never replaced
            taken = self._markdown.exists() or self._json.exists() or self._folder.is_file()
            return not (taken or any(self._folder.glob("page-*")))
        saved = _read_json(self._folder / JOB_FILE)
        owner = saved.get("source", self._job["source"])
        moved = saved.get("sha256") == self._job["sha256"] and not Path(owner).exists()
        return owner == self._job["source"] or moved

    def _acquire(self) -> bool:
        """False if another run has just taken this name for another input."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._folder / ".lock", timeout=0, thread_local=False)
        with suppress(Timeout):
            self._lock.acquire()
            return True
        deadline = time.monotonic() + _CLAIM_SECONDS
        while not (self._folder / JOB_FILE).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._is_ours():
            raise InputError(f"Another run is writing {self._folder}. Wait for it to finish.")
        return False

    def _write_job(self, job: dict[str, Any]) -> None:
        with replacing(self._folder / JOB_FILE) as file:
            file.write(json.dumps(job, indent=2, sort_keys=True).encode() + b"\n")

    def _remove(self, *paths: Path) -> None:
        for path in paths:
            with writing(path):
                path.unlink(missing_ok=True)

    def _path(self, number: int, ending: str) -> Path:
        return self._folder / f"page-{number:04}{ending}"


def _read_json(path: Path) -> dict[str, Any]:
    """A file that is missing or damaged counts as empty, and its work is done again."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its owner.") from None
