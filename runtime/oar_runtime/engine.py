"""The Python entry point: a compiled model, loaded on a device."""

import os
import pkgutil
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, overload

from .artifact import MODEL_FILES
from .artifact.locations import open_artifact
from .decoding.request import Request
from .decoding.scheduler import Scheduler
from .decoding.sequence import OnToken
from .decoding.speculation.hint import MAX_HINT
from .decoding.strategies import job_type
from .detectors import Detectors, Thresholds
from .devices import open_device
from .devices.base import Device, Kernels
from .documents import CropRequest, Detector, ModelLayout, Page, parse_document
from .documents.inputs.ranges import Pages
from .errors import ArtifactError, InputError
from .images import ImageSource, load_image
from .options import Options
from .processor import Processor
from .recipe import Recipe, installed_recipe
from .result import Result
from .stream import TextStream

_Events = Sequence[threading.Event | None]


class Engine:
    """Threads may share one: their requests share its lanes. Create it with `Engine.load`."""

    def __init__(self, recipe: Recipe, processor: Processor, device: Device, detectors: Detectors) -> None:
        self._detectors = detectors
        self._recipe, self._processor, self._device = recipe, processor, device
        self._manifest = device.artifact.manifest
        self._scheduler = Scheduler(device)
        self._job = job_type(device, processor)
        self._closing = threading.Event()
        self._release = weakref.finalize(self, _release, detectors, device)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str = "auto",
        *,
        graph: bool = True,
        rounding: bool = False,
        lanes: int | None = None,
        sha256: str | None = None,
        kernels: str = "auto",
    ) -> "Engine":
        """`path` is a folder, a pack, a hub repository, or the URL of a pack with its `sha256`.
        `device` is auto, cpu, cuda or cuda:N.

        Without `graph`, CUDA steps run eagerly. With `rounding`, the CPU rounds to the artifact's dtype
        wherever a GPU would. Up to `lanes` requests share each step; by default as many as fit, up to 16.
        `kernels` is auto, fused or tensorrt: which steps decode on a GPU.
        """
        artifact = open_artifact(path, sha256)
        artifact.check(weights=False)
        recipe = installed_recipe(artifact)
        if recipe.is_detector:
            raise ArtifactError(
                f"{artifact.path} is a layout detector and reads no text. Pass it as --layout."
            )
        processor = pkgutil.resolve_name(recipe.processor)(artifact.path / MODEL_FILES)
        opened = open_device(artifact, device, graph=graph, rounding=rounding, lanes=lanes, kernels=kernels)
        return cls(recipe, processor, opened, Detectors(artifact, opened.name, graph))

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`."""
        return self._device.name

    @property
    def lanes(self) -> int:
        return self._device.lanes

    @property
    def kernels(self) -> Kernels:
        """The `name` of the steps that decode, and the `reason` that they were chosen."""
        return self._device.kernels

    @property
    def key(self) -> str:
        """Equal for artifacts that were built from the same inputs."""
        return self._manifest.key

    @property
    def tasks(self) -> tuple[str, ...]:
        """The first is the default."""
        return tuple(self._recipe.tasks)

    @overload
    def generate(self, image: list[Any], **options: Any) -> list[Result]: ...

    @overload
    def generate(self, image: ImageSource | None = None, **options: Any) -> Result: ...

    def generate(
        self, image: Any = None, *, cancel: threading.Event | None = None, **options: Any
    ) -> Result | list[Result]:
        """Reads one image, or each of a list. Several images in one prompt go in `images`.

        Takes `task` or `prompt`, `hint`, `rotate` and the options in docs/generation.md.
        Setting `cancel` ends the request early, with the text so far.
        """
        if isinstance(image, (list, tuple)):
            return self._run_all((self._prepare(each, **options) for each in image), [cancel])
        return self._run(self._prepare(image, **options), [cancel])

    def stream(
        self, image: ImageSource | None = None, *, cancel: threading.Event | None = None, **options: Any
    ) -> TextStream:
        """Like `generate`, but yields the raw text as it comes. The stream's `result` has the rest."""
        request = self._prepare(image, **options)
        return TextStream(
            self._processor.tokenizer, lambda left, add: self._run(request, [cancel, left], add)
        )

    def parse(
        self,
        source: ImageSource,
        *,
        layout: str | os.PathLike[str] | Detector | None = "auto",
        layout_threshold: Thresholds = None,
        pages: Pages = None,
        dpi: float | None = None,
        password: str | None = None,
        rotate: int = 0,
        cancel: threading.Event | None = None,
        **options: Any,
    ) -> Iterator[Page]:
        """Reads a PDF, a picture or a folder, page by page. `options` apply to each region."""
        self._options(options)  # here, so that a bad option is one error and not one for each page
        own = self._processor.reader.named_layouts.get(layout) if isinstance(layout, str) else None
        detector: Detector | ModelLayout | None = (
            self._detectors.choose(None if own else layout, layout_threshold) or own
        )
        if detector is None and layout == "auto":
            detector = self._processor.reader.layout

        left = threading.Event()

        def recognize(crops: Sequence[CropRequest]) -> list[Result]:
            requests = (
                self._prepare(image, True, task=task, hint=hint and hint[:MAX_HINT], **options)
                for image, task, hint in crops
            )
            return self._run_all(requests, [cancel, left])

        # Without a detector a page is one request, so only several pages can fill the lanes.
        concurrent_pages = self.lanes if detector is None and self._device.min_batch_size == 2 else 1
        reading: dict[str, Any] = {"pages": pages, "dpi": dpi, "password": password, "rotate": rotate}
        parsed = parse_document(
            source, self._processor.reader, recognize, detector, concurrent_pages=concurrent_pages, **reading
        )
        return _until(parsed, [self._closing, *filter(None, [cancel])], left)

    def close(self) -> None:
        """Cancels any running request, and frees the device."""
        self._closing.set()
        self._scheduler.close()
        self._release()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, *, task: str | None, prompt: str | None, hint: str | None, **options: Any) -> None:
        """For the command line, where a bad flag should be one error and not one for each image."""
        self._options(options)
        self._task_and_text(task, prompt)
        _text("hint", hint or "", MAX_HINT)

    def _options(self, given: dict[str, Any], task: str | None = None) -> Options:
        options = Options.resolve(
            self._processor.defaults(task), given, self._manifest.buffers["logits"].shape[1]
        )
        self._job.check(self._device, options)
        return options

    def _task_and_text(self, task: str | None, prompt: str | None) -> tuple[str | None, str]:
        if prompt is not None:
            if task is not None:
                raise InputError("Both a task and a prompt were given. A task stands for a prompt: give one.")
            return None, _text("prompt", prompt, 64 * self._manifest.limits["max_context"])
        task = self.tasks[0] if task is None else str(task).lower()
        if task not in self.tasks:
            raise InputError(f"{self._recipe.name} has no task {task!r}. Use one of {', '.join(self.tasks)}.")
        return task, self._recipe.tasks[task]

    def _prepare(
        self,
        image: ImageSource | None,
        in_page: bool = False,
        /,
        *,
        images: Sequence[ImageSource] = (),
        task: str | None = None,
        prompt: str | None = None,
        hint: str | None = None,
        rotate: int = 0,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        **given: Any,
    ) -> Request:
        """All the host's work before the device is needed, so that threads can overlap it."""
        started, limits = time.perf_counter(), self._manifest.limits
        task, text = self._task_and_text(task, prompt)
        options = self._options(given, task)
        hint = None if hint is None else _text("hint", hint, MAX_HINT)
        if not isinstance(images, (list, tuple)):
            raise InputError("`images` must be a list. Pass a single image as the first argument.")
        sources = [*([] if image is None else [image]), *images]
        if not sources and task is not None:
            raise InputError("There is no image to read. Pass one, or give a prompt that needs none.")
        pictures = [load_image(source, rotate=rotate) for source in sources]
        processor = self._processor.for_request(task, in_page).with_pixels(min_pixels, max_pixels)
        prepared = processor.prompt(pictures, text, limits["max_image_tokens"])
        if len(prepared.ids) >= self._job.context(self._device):
            raise InputError(
                f"The prompt has {len(prepared.ids)} tokens, {(prepared.image_rows >= 0).sum()} of them for "
                f"images, which leaves no room in this engine's context of {limits['max_context']}. "
                "Shorten it, or build with a larger --max-context."
            )
        return Request(prepared, task, hint, options, time.perf_counter() - started)

    def _run(self, request: Request, cancel: _Events, on_token: OnToken | None = None) -> Result:
        return self._run_all([request], cancel, on_token)[0]

    def _run_all(
        self, requests: Iterable[Request], cancel: _Events, on_token: OnToken | None = None
    ) -> list[Result]:
        results = []
        with closing(self._outcomes(requests, cancel, on_token)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                results.append(outcome)
        return results

    def _outcomes(
        self, requests: Iterable[Request | Exception], cancel: _Events = (), on_token: OnToken | None = None
    ) -> Generator[Result | Exception, None, None]:
        """In order, though they run side by side. An exception among the requests is its own outcome."""
        events = [self._closing, *filter(None, cancel)]
        jobs = (
            request
            if isinstance(request, Exception)
            else self._job(self._device, self._processor, request, events, on_token)
            for request in requests
        )
        return self._scheduler.run(jobs)


def _release(detectors: Detectors, device: Device) -> None:
    detectors.close()
    device.close()


def _until(
    pages: Generator[Page, None, None], events: Sequence[threading.Event], left: threading.Event
) -> Iterator[Page]:
    try:
        for page in pages:
            yield page
            if any(event.is_set() for event in events):
                return
    finally:
        left.set()
        pages.close()


def _text(name: str, value: object, most: int) -> str:
    if not isinstance(value, str):
        raise InputError(f"The {name} must be text, not {type(value).__name__}.")
    if len(value) > most:
        raise InputError(f"The {name} has {len(value)} characters, and the limit is {most}. Shorten it.")
    return value.encode("utf-8", "replace").decode()  # the tokenizer cannot take lone surrogates
