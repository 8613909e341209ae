"""Many documents through one engine, page by page, with an output folder that a rerun resumes."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from oar_runtime.compat import old_names
from oar_runtime.corpus.store import Store, stem_of
from oar_runtime.documents.files import writing
from oar_runtime.documents.inputs.folders import expand_folders
from oar_runtime.documents.inputs.sources import InputOptions, page_numbers, read_page
from oar_runtime.documents.overlay import draw_overlay
from oar_runtime.documents.page import Page
from oar_runtime.documents.prefetch import prefetch
from oar_runtime.errors import InputError
from oar_runtime.images import ImageSource, is_pdf


class Parser(Protocol):
    """What a job needs of an Engine."""

    @property
    def key(self) -> str: ...

    def parse(self, source: ImageSource, *args: Any, **options: Any) -> Iterator[Page]: ...


class Outcome(NamedTuple):
    """A page that a job gives, whether read now or loaded from the output folder."""

    page: Page
    resumed: bool = False  # an earlier run read it


@dataclass
class _Document:
    path: Path
    numbers: list[int] = field(default_factory=list)  # the pages wanted
    error: str | None = None
    store: Store | None = None
    missing: list[int] = field(default_factory=list)  # the pages still to read
    picture: ImageSource | None = None  # its only page, if that was decoded ahead


class DocumentJob:
    """A resumable run over many documents. Making one counts each input's pages, and needs no engine yet."""

    def __init__(
        self,
        inputs: Iterable[str | os.PathLike[str]],
        input_options: InputOptions,
        *,
        output: Path | None = None,
        overlay: bool = False,
    ) -> None:
        if overlay and output is None:
            raise InputError("--overlay writes pictures, so it needs a folder. Add --output DIR.")
        self.input_options, self.output, self.overlay = input_options, output, overlay
        paths: dict[str, Path] = {}
        for path in expand_folders(inputs):
            paths.setdefault(os.path.realpath(path), path)
        self._documents = [self._survey(path) for path in paths.values()]

    @property
    def paths(self) -> list[Path]:
        """Each file once, in order, with folders expanded."""
        return [document.path for document in self._documents]

    @property
    def total(self) -> int:
        """How many outcomes `run` gives: one for each page, and one for each file that does not open."""
        return sum(len(document.numbers) or 1 for document in self._documents)

    @property
    def unreadable(self) -> list[Page]:
        return [Page(str(item.path), 0, error=item.error) for item in self._documents if item.error]

    def reserve_names(self) -> None:
        """Make the output folder, and name files of one stem as `run` would, before workers race for it."""
        if self.output is None:
            return
        with writing(self.output):
            self.output.mkdir(parents=True, exist_ok=True)
        stems = {item.path: stem_of(item.path).casefold() for item in self._documents if not item.error}
        counts = Counter(stems.values())
        for path, stem in stems.items():
            if counts[stem] > 1:
                with suppress(InputError):  # reported when its turn comes
                    Store(self.output, path, settings="").close()

    def run(self, engine: Parser, **options: Any) -> Generator[Outcome, None, None]:
        """Yields every page in order. An option that `engine.parse` refuses ends the job, being no file's fault."""
        settings = _settings(engine.key, self.input_options, options)
        with closing(prefetch(self._prepared(settings))) as documents:
            for document in documents:
                with closing(document.store) if document.store else nullcontext():
                    fresh = self._start(document, engine, options)
                    try:
                        yield from self._read(document, fresh)
                    except InputError as error:
                        yield Outcome(Page(str(document.path), 0, error=str(error)))

    def _survey(self, path: Path) -> _Document:
        try:
            return _Document(path, page_numbers(path, self.input_options))
        except InputError as error:
            return _Document(path, error=str(error))

    def _prepared(self, settings: str) -> Generator[_Document, None, None]:
        for surveyed in self._documents:
            document = self._prepare(surveyed, settings)
            try:
                yield document
            except GeneratorExit:  # the job stopped before this one's turn
                if document.store:
                    document.store.close()
                raise

    def _prepare(self, surveyed: _Document, settings: str) -> _Document:
        """Runs while the document before is being read."""
        document = replace(surveyed, missing=surveyed.numbers)
        if document.error:
            return document
        try:
            if self.output is not None:
                store = document.store = Store(self.output, document.path, settings)
                document.missing = [n for n in document.numbers if not _is_done(store.load(n))]
            # The engine decodes ahead within a document, which a folder of single scans would not gain from.
            if document.missing == [1] and not is_pdf(document.path):
                document.picture = read_page(document.path, 1, replace(self.input_options, rotate=0)).image
        except InputError as error:
            document.error = str(error)
        return document

    def _start(self, document: _Document, engine: Parser, options: Mapping[str, Any]) -> Iterator[Page]:
        """The engine checks its options now, and opens the file only when a page is asked for."""
        if document.error or not document.missing:
            return iter(())
        inputs = vars(self.input_options) | {"pages": document.missing}
        return engine.parse(document.picture or document.path, **inputs, **options)

    def _read(self, document: _Document, fresh: Iterator[Page]) -> Iterator[Outcome]:
        if document.error:
            raise InputError(document.error)
        store, missing = document.store, set(document.missing)
        for number in document.numbers:
            page = store.load(number) if store and number not in missing else next(fresh, None)
            if page is None or page.number != number:
                raise InputError(f"{document.path} or its output changed during the run. Run it again.")
            page.source = str(document.path)
            if store and number in missing:
                store.save(page)
            if store and self.overlay and page.error is None and not store.has_overlay(number):
                self._draw(page, document.path, store)
            yield Outcome(page, resumed=number not in missing)
        next(fresh, None)  # lets it close the file
        if store:
            store.assemble(document.numbers)

    def _draw(self, page: Page, path: Path, store: Store) -> None:
        """Pages do not keep their picture, so it is decoded again; a PDF's is capped to the size it had."""
        options = replace(self.input_options, dpi=10_000)
        if image := read_page(path, page.number, options, max(page.width, page.height)).image:
            store.save_overlay(page.number, draw_overlay(page, image))


def _is_done(page: Page | None) -> bool:
    """A failure or a timeout may not happen a second time."""
    if page is None or page.error is not None:
        return False
    return not any(answer.finish_reason in ("timeout", "cancelled") for answer in page.raw)


def _settings(key: str, inputs: InputOptions, options: Mapping[str, Any]) -> str:
    """A digest of all that can change a page, apart from the input itself."""
    try:
        release = version("oar-trt")
    except PackageNotFoundError:  # running from a checkout
        release = None
    dpi = inputs.dpi and float(inputs.dpi)  # 72 and 72.0 are one setting
    values = [release, key, dpi, inputs.rotate, options, _folder_state(options.get("layout"))]
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()


def _folder_state(layout: object) -> list[tuple[str, int, int]]:
    """A detector given as a folder may be rebuilt under the same path."""
    if not isinstance(layout, (str, Path)) or layout in ("auto", "none") or not Path(layout).is_dir():
        return []
    files = sorted(path for path in Path(layout).iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


__getattr__ = old_names(__name__)
