"""The Python entry point: a compiled model, loaded on a device."""

import logging
import os
import pkgutil
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack, overload

from ..artifact import MODEL_FILES, Artifact
from ..artifact.locations import is_compiled, open_artifact
from ..building import built
from ..decoding.handoff import Handoff
from ..decoding.loop import DecodeLoop
from ..decoding.request import Request
from ..decoding.sequence import Caller, OnToken, OnTopLogprobs
from ..decoding.speculation.hint import MAX_HINT
from ..decoding.strategies import sequence_type
from ..decoding.tracing import Trace, trace
from ..detectors import Detectors, Thresholds
from ..devices import open_device
from ..devices.base import Device, Kernels
from ..documents import CropRequest, Detector, ModelLayout, Page, parse_document
from ..documents.inputs.ranges import Pages
from ..documents.inputs.sources import InputOptions, Source, read_pages
from ..documents.pipeline import TextLayerUse, check_settings
from ..documents.reader import picture_kinds
from ..errors import CLOSED, ArtifactError, InputError, OarError
from ..images import ImageSource, Rotation
from ..options import GRAMMAR_OPTIONS, GenerationOptions, Options, RequestOptions, Schema
from ..processor import Processor
from ..processor.detokenizer import Detokenizer
from ..processor.vocabulary import Vocabulary
from ..recipe import Recipe, find_recipe, installed_recipe
from ..result import Result
from . import asynchronous
from .asynchronous import AsyncTextStream
from .extraction import Extraction, Extractor
from .input_processor import InputProcessor
from .pages import until, with_producer
from .stream import Run, TextStream, send_text

log = logging.getLogger("oar")

Cancel = threading.Event | Iterable[threading.Event | None] | None


class Engine:
    """A compiled model on a device, created by `Engine.load`.

    Threads may share one, and their requests are batched continuously in its lanes.
    """

    def __init__(
        self,
        recipe: Recipe,
        processor: Processor,
        device: Device,
        detectors: Detectors,
        image_cache: bool = True,
    ) -> None:
        self._recipe, self._device, self._detectors = recipe, device, detectors
        self.artifact: Artifact = device.artifact
        """The compiled model's folder and manifest."""
        self._sequence_type = sequence_type(device.capabilities, processor)
        self._inputs = InputProcessor(
            recipe, processor, self.artifact, device.capabilities, self._sequence_type, image_cache
        )
        self._prepare, self._process = self._inputs.prepare, os.getpid()
        # For coroutines. With twice the lanes, the next requests are prepared while the lanes are busy.
        self._executor = ThreadPoolExecutor(2 * device.lanes + 2, "oar-async")
        self._closing, self._vocabulary = threading.Event(), Vocabulary(processor.tokenizer)
        self._close_detectors = weakref.finalize(self, _close, detectors, self._process)
        self._loop = DecodeLoop(device)
        self._handoff = Handoff(self._loop, weakref.finalize(self, _close, device, self._process))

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
        threads: int | None = None,
        image_cache: bool = True,
    ) -> "Engine":
        """Loads a compiled model.

        Args:
            path: A folder, a pack, a hub repository or the URL of a pack; or else a model's name, which is built
                once and kept in the cache.
            device: `auto`, `cuda`, `cuda:N`, `openvino` or `cpu`.
            graph: Whether CUDA steps run as graphs, or else one launch at a time.
            rounding: Whether the CPU rounds to the artifact's dtype wherever a GPU would.
            lanes: The most requests that share a step. By default as many as fit, up to 16.
            sha256: The digest that the pack must have. A URL needs one.
            kernels: Which steps decode on a GPU or on `openvino`: `auto`, `fused` or `tensorrt`.
            threads: The threads that a CPU device computes on. By default, the cores that the process may use.
            image_cache: Whether an image that was read lately skips the vision tower.
        """
        if isinstance(path, str) and sha256 is None and not is_compiled(path) and find_recipe(path):
            path = built(path)
        artifact = open_artifact(path, sha256)
        artifact.check(weights=False)
        recipe = installed_recipe(artifact)
        if recipe.is_detector:
            raise ArtifactError(
                f"{artifact.path} is a layout detector and reads no text. Pass it as --layout."
            )
        processor = pkgutil.resolve_name(recipe.processor)(artifact.path / MODEL_FILES)
        opened = open_device(
            artifact, device, graph=graph, rounding=rounding, lanes=lanes, kernels=kernels, threads=threads
        )
        log.info(
            "Loaded %s from %s on %s, with %d lanes", recipe.name, artifact.path, opened.name, opened.lanes
        )
        return cls(recipe, processor, opened, Detectors(artifact, opened.name, graph, threads), image_cache)

    @property
    def processor(self) -> Processor:
        """The model's tokenizer, chat template and image preprocessing."""
        return self._inputs.processor

    @processor.setter
    def processor(self, processor: Processor) -> None:
        self._inputs.processor = processor

    @property
    def name(self) -> str:
        """The model's name, as `oar-build models` lists it."""
        return self._recipe.name

    @property
    def device(self) -> str:
        """The device in use: `cuda:N`, `openvino` or `cpu`."""
        return self._device.name

    @property
    def dtype(self) -> str:
        """The type that the device computes in: `bf16`, `fp16` or `fp32`."""
        return self._device.dtype

    @property
    def threads(self) -> int:
        """The most threads that a CPU device computes on, and 0 on a GPU."""
        return self._device.threads

    @property
    def lanes(self) -> int:
        """The most requests that share a decode step."""
        return self._device.lanes

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self.artifact.manifest.limits["max_context"]

    @property
    def kernels(self) -> Kernels:
        """The `name` of the steps that decode, and the `reason` that they were chosen."""
        return self._device.kernels

    @property
    def key(self) -> str:
        """The build key, which is equal for artifacts that were built from the same inputs."""
        return self.artifact.manifest.key

    @property
    def tasks(self) -> tuple[str, ...]:
        """The names of the model's tasks. The first is the default."""
        return tuple(self._recipe.tasks)

    @property
    def decode_steps(self) -> int:
        """The decode steps run since loading. A step that requests share counts once."""
        return self._loop.runner.steps

    @overload
    def generate(
        self, image: ImageSource | None = None, *, cancel: Cancel = None, **options: Unpack[RequestOptions]
    ) -> Result: ...

    @overload
    def generate(
        self, image: list[Any] | tuple[Any, ...], *, cancel: Cancel = None, **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    def generate(
        self, image: Any = None, *, cancel: Cancel = None, **options: Unpack[RequestOptions]
    ) -> Result | list[Result]:
        """Reads one image, or each of a list. Setting `cancel` ends the request early, with the text so far."""
        if isinstance(image, (list, tuple)):
            return _results(self.run_many((self.prepare(each, **options) for each in image), cancel=cancel))
        return self.run(self.prepare(image, **options), cancel=cancel)

    def stream(
        self, image: ImageSource | None = None, *, cancel: Cancel = None, **options: Unpack[RequestOptions]
    ) -> TextStream:
        """Reads one image, and yields the raw text as it comes. The stream's `result` has the rest."""
        request = self.prepare(image, **options)
        return TextStream(
            self.processor.tokenizer, self._runner(request, cancel), request.options.stop_strings
        )

    def parse(
        self,
        source: Source,
        *,
        prompt: str | None = None,
        layout: str | os.PathLike[str] | Detector | None = "auto",
        layout_threshold: Thresholds = None,
        read: str | Iterable[str] = (),
        keep: str | Iterable[str] = (),
        retries: int = 2,
        text_layer: TextLayerUse = "hint",
        pages: Pages = None,
        dpi: float | None = None,
        password: str | None = None,
        rotate: Rotation = 0,
        cancel: Cancel = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[Page]:
        """Reads a PDF, a picture, a folder or a list of them, page by page. `options` apply to each region.

        A `prompt` takes the place of the model's tasks, and pages are then read whole unless `layout` names a detector.
        `read` names the pictures whose content is read too: `charts`, `seals` or `images`.
        `keep`, `retries` and `text_layer` are as in `parse_document`.
        """
        self._check_open()
        for name in GRAMMAR_OPTIONS:
            if options.get(name) is not None:
                raise InputError(f"{name} would constrain every region of a page. Use extract, or generate.")
        for name in {"task", "hint"}.intersection(options):
            raise InputError(f"parse chooses each region's {name} itself. Leave it out, or use generate.")
        # Checked here, so that a bad value is one error and not one for each page.
        self.check_options(prompt=prompt, **options)
        keep, read = check_settings(retries, text_layer, keep).keep, picture_kinds(read)
        reader = self.processor.reader.with_pictures(read) if read else self.processor.reader
        layout = None if prompt is not None and layout == "auto" else layout
        own = self.processor.reader.named_layouts.get(layout) if isinstance(layout, str) else None
        detector: Detector | ModelLayout | None = (
            self._detectors.choose(None if own else layout, layout_threshold) or own
        )
        if detector is None and layout == "auto":
            detector = self.processor.reader.layout
        if read and detector is None:
            raise InputError(
                "Pages are being read whole, so no pictures are found to read. Use a layout detector."
            )

        left, events = threading.Event(), _events(cancel)
        caller_events = [self._closing, *events, left]

        def prepare(crop: CropRequest) -> Request:
            lists_regions = isinstance(detector, ModelLayout) and crop.task == detector.task
            ask: dict[str, Any] = (
                {"task": crop.task} if prompt is None or lists_regions else {"prompt": prompt}
            )
            return self._prepare(crop.image, True, hint=crop.hint and crop.hint[:MAX_HINT], **ask, **options)

        def recognize(crops: Sequence[CropRequest]) -> list[Result]:
            return _results(self._outcomes(map(prepare, crops), Caller(caller_events, group=left)))

        # The next pages' crops take the lanes that this page's leave. A CPU gains less, and its first page would wait.
        concurrent_pages = self.lanes if self._device.min_batch_size == 2 else 1 if detector is None else 3
        shared: dict[str, Any] = dict(
            dpi=dpi, rotate=rotate, keep=keep, retries=retries, text_layer=text_layer
        )
        parsed = parse_document(
            source,
            reader,
            recognize,
            detector,
            pages=pages,
            password=password,
            concurrent_pages=concurrent_pages,
            cancel=caller_events,
            token_bytes=self._vocabulary.spelling,
            **shared,
        )
        own_settings = dict(
            prompt=prompt, layout=layout or "none", layout_threshold=layout_threshold, read=read
        )
        parsed = with_producer(parsed, self.artifact.manifest, {**shared, **own_settings, **options})
        return until(parsed, self._closing, events, left)

    def extract(
        self,
        source: Source,
        schema: Schema,
        *,
        prompt: str | None = None,
        pages: Pages = None,
        dpi: float | None = None,
        password: str | None = None,
        rotate: Rotation = 0,
        cancel: Cancel = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[Extraction]:
        """Reads the fields of a JSON schema or a Pydantic class from each page of what `parse` takes.

        A `prompt` takes the place of the model's own for extraction, which is built from the schema.
        """
        self._check_open()
        extractor = Extractor(self._recipe, self._vocabulary, schema, prompt, options, self.check_options)
        left, events, reader = threading.Event(), _events(cancel), self.processor.reader
        caller = Caller([self._closing, *events, left])
        source_pages = read_pages(
            source,
            InputOptions(pages, dpi, password, rotate),
            max_side=reader.max_side if dpi is None else None,
            default_dpi=reader.dpi,
            cancel=caller.cancel,
        )
        extracted = extractor.run(
            source_pages, self.prepare, lambda requests: self._outcomes(requests, caller)
        )
        return until(extracted, self._closing, events, left)

    @overload
    async def agenerate(
        self, image: ImageSource | None = None, **options: Unpack[RequestOptions]
    ) -> Result: ...

    @overload
    async def agenerate(
        self, image: list[Any] | tuple[Any, ...], **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    async def agenerate(self, image: Any = None, **options: Unpack[RequestOptions]) -> Result | list[Result]:
        """`generate` as a coroutine. Cancelling its task frees its lanes."""
        return await asynchronous.call(
            self._threads(), lambda left: self.generate(image, **_also(left, options))
        )

    def astream(self, image: ImageSource | None = None, **options: Unpack[RequestOptions]) -> AsyncTextStream:
        """`stream` for `async for`."""

        def run(send: Callable[[str], object], left: threading.Event) -> Result:
            request = self.prepare(image, **options)
            detokenizer = Detokenizer(self.processor.tokenizer, request.options.stop_strings)
            return send_text(self._runner(request, None), detokenizer, send, left)

        return AsyncTextStream(self._threads(), run)

    def aparse(self, source: Source, **keywords: Any) -> AsyncIterator[Page]:
        """`parse` for `async for`. Leaving the loop, or cancelling its task, frees its lanes."""
        return asynchronous.iterate(self._threads(), lambda left: self.parse(source, **_also(left, keywords)))

    def aextract(self, source: Source, schema: Schema, **keywords: Any) -> AsyncIterator[Extraction]:
        """`extract` for `async for`. Leaving the loop, or cancelling its task, frees its lanes."""
        return asynchronous.iterate(
            self._threads(), lambda left: self.extract(source, schema, **_also(left, keywords))
        )

    def check_options(
        self,
        *,
        task: str | None = None,
        prompt: str | None = None,
        hint: str | None = None,
        **options: Unpack[GenerationOptions],
    ) -> None:
        """Raises `InputError` for what no request could use, so that a job can fail before its first image."""
        self._inputs.check(task, prompt, hint, options)

    def prepare(self, image: ImageSource | None = None, **options: Unpack[RequestOptions]) -> Request:
        """Checks a request, preprocesses its images and tokenizes its prompt, without using the device."""
        return self._prepare(image, False, **options)

    def run(
        self,
        request: Request,
        *,
        cancel: Cancel = None,
        on_token: OnToken | None = None,
        on_top_logprobs: OnTopLogprobs | None = None,
    ) -> Result:
        """Runs a prepared request. `on_token` gets each token and its log-probability, and must not block.

        With the option `top_logprobs`, `on_top_logprobs` gets a token's list just before `on_token` gets the token.
        """
        caller = Caller([self._closing, *_events(cancel)], on_token, on_top_logprobs=on_top_logprobs)
        return _results(self._outcomes([request], caller))[0]

    def run_many(
        self,
        requests: Iterable[Request | Exception],
        *,
        cancel: Cancel = None,
        on_token: OnToken | None = None,
    ) -> Generator[Result | Exception, None, None]:
        """Runs prepared requests in a batch, and yields each one's result or error, in order.

        It takes the next request only when a lane is about to be free. An exception among them is passed on.
        """
        return self._outcomes(requests, Caller([self._closing, *_events(cancel)], on_token))

    def trace(self, request: Request, token_ids: Sequence[int]) -> Trace:
        """The image rows and logits of a request with `token_ids` forced. No other request may be running."""
        self._check_open()
        forced = replace(
            request, options=Options(len(token_ids), speculation="off"), image_keys=(), grammar=None
        )
        plain = self._sequence_type(
            self._device.capabilities, self.max_context, self.processor, forced, Caller()
        )
        return trace(self._loop.runner.buffers, plain, token_ids)

    def close(self) -> None:
        """Cancels any running request, and frees the device. A signal handler may call it."""
        if os.getpid() == self._process:
            self._closing.set()
            self._handoff.close()
            self._close_detectors()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _threads(self) -> ThreadPoolExecutor:
        self._check_open()  # after a fork, nothing would take the work
        return self._executor

    def _runner(self, request: Request, cancel: Cancel) -> Run:
        return lambda left, add: self.run(request, cancel=[*_events(cancel), left], on_token=add)

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            raise OarError(
                "This engine was loaded before a fork, and its device and threads stayed in the parent process. "
                "Call Engine.load in each process, after the fork."
            )
        if self._closing.is_set():
            raise OarError(CLOSED)

    def _outcomes(
        self, requests: Iterable[Request | Exception], caller: Caller
    ) -> Generator[Result | Exception, None, None]:
        self._check_open()
        model = self._device.capabilities, self.max_context, self.processor
        yield from self._handoff.run(
            each if isinstance(each, Exception) else self._sequence_type(*model, each, caller)
            for each in requests
        )


def _results(outcomes: Generator[Result | Exception, None, None]) -> list[Result]:
    results = []
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            results.append(outcome)
    return results


def _events(cancel: Cancel) -> list[threading.Event]:
    return list(filter(None, cancel if isinstance(cancel, Iterable) else [cancel]))


def _also(left: threading.Event, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords, with one more event that cancels."""
    return {**keywords, "cancel": [left, *_events(keywords.get("cancel"))]}


def _close(owned: Detectors | Device, process: int) -> None:
    if os.getpid() == process:  # a forked child must leave its parent's alone
        owned.close()
