"""Text as it is generated."""

import queue
import threading
from collections.abc import Callable, Iterator

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ..processor.byte_tokens import ByteMender
from ..result import Result


class Detokenizer:
    """An incremental detokenizer, which gives whole characters only."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._mender = ByteMender(tokenizer)
        self._ids: list[int] = []
        self._given = 0  # characters

    def add(self, token: int) -> str:
        mended = self._mender.add(token)
        self._ids += mended
        text = "".join(self._decoder.step(self._tokenizer, each) or "" for each in mended)
        self._given += len(text)
        return text

    def rest(self) -> str:
        """The text of the last bytes, which never became a character."""
        whole = self._tokenizer.decode(self._ids + self._mender.flush(), skip_special_tokens=False)
        return whole[self._given :]


class TextStream:
    """A running request's text, in pieces of whole characters that add up to the result's `raw_text`.

    The request runs on a thread of its own, so a slow or absent reader holds up neither the device nor
    the engine's other users. Leaving the loop early cancels it.
    """

    def __init__(
        self, tokenizer: Tokenizer, run: Callable[[threading.Event, Callable[[int, float], None]], Result]
    ) -> None:
        self._cancel = threading.Event()
        self._thread = _StreamThread(tokenizer, run, self._cancel)
        self._thread.start()

    def __iter__(self) -> Iterator[str]:
        try:
            while (piece := self._thread.next_piece()) is not None:
                yield piece
        finally:
            self.cancel()

    def __next__(self) -> str:
        if (piece := self._thread.next_piece()) is None:
            raise StopIteration
        return piece

    def __enter__(self) -> "TextStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Ends the request early, from any thread. The text so far is kept."""
        self._cancel.set()

    def close(self) -> None:
        """Cancels the request, and waits for it to end."""
        self.cancel()
        self._thread.join()

    @property
    def result(self) -> Result:
        """The request's result. Reading it waits for the request to end."""
        self._thread.join()
        if isinstance(self._thread.outcome, BaseException):
            raise self._thread.outcome
        return self._thread.outcome


class _StreamThread(threading.Thread):
    outcome: Result | BaseException

    def __init__(
        self,
        tokenizer: Tokenizer,
        run: Callable[[threading.Event, Callable[[int, float], None]], Result],
        cancel: threading.Event,
    ) -> None:
        super().__init__(name="oar-stream")
        self._detokenizer, self._run, self._cancel = Detokenizer(tokenizer), run, cancel
        self._pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self.outcome = self._run(self._cancel, self._add)
            self._send(self._detokenizer.rest())
        except BaseException as error:
            self.outcome = error
        self._pieces.put(None)

    def next_piece(self) -> str | None:
        if (piece := self._pieces.get()) is None:
            self._pieces.put(None)  # for whoever asks next
            if isinstance(self.outcome, BaseException):
                raise self.outcome
        return piece

    def _add(self, token: int, logprob: float) -> None:
        self._send(self._detokenizer.add(token))

    def _send(self, piece: str) -> None:
        if piece:
            self._pieces.put(piece)
