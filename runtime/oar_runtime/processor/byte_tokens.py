"""Decoding for tokenizers with byte fallback, which spell a rare character as one `<0xNN>` token a byte."""

import codecs
import re

from tokenizers import Tokenizer

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class ByteMender:
    """Passes tokens on, with every run of byte tokens made valid UTF-8.

    The library's decoder replaces a whole run if one byte of it is bad or missing. That loses the good
    characters in the run, and a stream has already sent them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._active = bool(getattr(tokenizer.model, "byte_fallback", False))
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> list[int]:
        """Holds back the bytes of a character until it is whole."""
        if not self._active:
            return [token]
        if (name := self._tokenizer.id_to_token(token)) is None:  # a padding row, which decodes to nothing
            return []
        if byte := _BYTE.fullmatch(name):
            return self._spell(self._utf8.decode(bytes.fromhex(byte[1])))
        return [*self.flush(), token]

    def flush(self) -> list[int]:
        return self._spell(self._utf8.decode(b"", final=True))

    def _spell(self, text: str) -> list[int]:
        tokens = (self._tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in text.encode())
        return [token for token in tokens if token is not None]
