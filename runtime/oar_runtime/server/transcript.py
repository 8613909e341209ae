"""A chat answer as it grows: tokens in, and text out as soon as no stop string can claim it."""

from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from ..decoding.stream import Detokenizer
from .chat_request import ChatRequest

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._byte_fallback = bool(getattr(tokenizer.model, "byte_fallback", False))
        self.special = {token for token, added in self._added.items() if added.special}

    def spelling(self, token: int) -> bytes:
        """It may be part of a character."""
        name = self.tokenizer.id_to_token(token) or ""
        if self._byte_fallback and len(name) == 6 and name.startswith("<0x"):
            return bytes.fromhex(name[3:5])
        if token in self._added:
            return name.encode()
        if self._byte_fallback or not _BYTE_OF.keys() >= set(name):
            return name.replace("▁", " ").encode()
        return bytes(_BYTE_OF[character] for character in name)


@dataclass
class Piece:
    text: str = ""
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form, if they were asked for


class Transcript:
    def __init__(self, vocabulary: Vocabulary, request: ChatRequest) -> None:
        self._vocabulary, self._request = vocabulary, request
        self._detokenizer = Detokenizer(vocabulary.tokenizer)
        self._held = ""  # it may be the start of a stop string
        self.tokens = 0
        self.stopped_by: str | int | None = None  # one of the request's stop strings or tokens

    def add(self, token: int, logprob: float) -> Piece:
        """Tokens that the device made after the stop count for nothing."""
        if self.stopped_by is not None:
            return Piece()
        self.tokens += 1
        if token in self._request.stop_token_ids:
            self.stopped_by = token
            if not self._request.include_stop_str_in_output:
                return Piece()
        hidden = self._request.skip_special_tokens and token in self._vocabulary.special
        piece = Piece("" if hidden else self._release(self._detokenizer.add(token)))
        if self._request.logprobs:
            spelling = self._vocabulary.spelling(token)
            entry = {"token": spelling.decode(errors="replace"), "bytes": list(spelling), "top_logprobs": []}
            piece.logprobs.append(entry | {"logprob": max(logprob, -9999.0)})  # JSON has no infinity
        return piece

    def finish(self) -> Piece:
        return Piece("" if isinstance(self.stopped_by, str) else self._held + self._detokenizer.rest())

    def _release(self, new: str) -> str:
        text, stops = self._held + new, self._request.stop
        if found := [(text.index(stop) + len(stop), stop) for stop in stops if stop in text]:
            end, stop = min(found)
            self.stopped_by = stop
            return text[: end if self._request.include_stop_str_in_output else end - len(stop)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
