"""The host's handle on one sequence's state on the device: uploads, prefill, steps and read-backs."""

from collections.abc import Iterator

import numpy as np

from oar_plugins.state import RECENT, STATE, Status, record, word_of, words

from ..devices.base import Device
from ..errors import DeviceError, InputError
from ..processor import Prompt


class Lane:
    """One sequence's tokens, options and decoding state on the device.

    They lie in the batch-1 buffers `state`, `options` and `history`, or at the lane's index in the `lanes.`
    buffers of a batch. After a read-back the host knows all of them, so moving is three small uploads.
    """

    def __init__(self, device: Device, prompt: Prompt, limit: int, options: np.ndarray) -> None:
        """`limit` is the length, with the prompt, at which to stop."""
        self.device, self.prompt = device, prompt
        self.tokens: list[int] = prompt.ids.tolist()  # as of the last read-back
        self.logprobs: list[float] = []
        self.batched = False
        self.steps = 0  # queued while it ran alone
        self._options, self._programs = options, device.capabilities.step_programs

        self.state = record(np.zeros(words(STATE), np.int32), STATE)
        self.state["status"], self.state["limit"] = Status.RUNNING, limit
        self.state["prompt"] = len(prompt.ids)
        self.state["position_offset"] = prompt.positions[-1, 0] - (len(prompt.ids) - 1)
        self.state["passes"] = -1  # the first token belongs to prefill

    @property
    def index(self) -> int:
        """Which lane this is. Stored kernels call the field `seat`."""
        return int(self.state["seat"])

    def upload(self, *, batched: bool) -> None:
        """Writes its state to the buffers of the batch, or to the batch-1 buffers."""
        self.batched, self.state["count"], self.state["drafts"] = batched, len(self.tokens), 0
        self._write("state", np.frombuffer(self.state.tobytes(), np.int32))
        self._write("options", self._options)
        self._write("history", np.array(self.tokens))

    def positions(self, slots: np.ndarray) -> np.ndarray:
        known = len(self.prompt.ids)
        return self.prompt.positions[np.minimum(slots, known - 1)] + np.maximum(slots - known + 1, 0)[:, None]

    @property
    def base(self) -> int:
        """The first row of the KV cache pool that is its own."""
        return int(self.state["start"] + self.state["shared"])

    @property
    def running(self) -> bool:
        return self.state["status"] == Status.RUNNING

    @property
    def room(self) -> int:
        return int(self.state["limit"]) - len(self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.prompt.ids) :]

    def encode_images(self) -> Iterator[None]:
        """Runs the vision tower, yielding after each run."""
        at = 0
        views = (
            view for whole in self.prompt.pictures for view in (whole.views or {"vision": whole}).items()
        )
        for program, picture in views:
            name, pixels = next(iter(picture.inputs.items()))
            batch, count = self.device.buffers[f"{program}.{name}"].shape[0], len(pixels)
            for first in range(0, count, batch):
                items = min(batch, count - first)
                rows = picture.tokens * items // count
                for name, array in picture.inputs.items():
                    # An input with an entry for each row comes with a tower that takes the whole image.
                    part = array[first : first + items] if len(array) == count else array
                    self.device.write(f"{program}.{name}", part)
                self.device.run(program, items=items, rows=rows, at=at)
                at += rows
                yield

    def chunks(self, length: int, size: int) -> Iterator[range]:
        return (range(first, min(first + size, length)) for first in range(0, length, size))

    def first_chunk_rows(self, tokens: int) -> int:
        """The rows of KV cache that prefill writes for a first chunk of so many tokens."""
        return self.device.padded_rows(tokens)

    def prefill(self, length: int | None = None) -> Iterator[int]:
        """Fills the KV cache for its first tokens, or all, in chunks. Yields the number done after each."""
        device, length = self.device, length or len(self.tokens)
        chunk, start = device.buffers["prefill.tokens"].shape[0], int(self.state["start"])
        ring = device.buffers["features"].shape[0] if "features" in device.buffers else 1
        image_rows = np.pad(
            self.prompt.image_rows, (0, len(self.tokens) - len(self.prompt.ids)), constant_values=-1
        )
        for slots in self.chunks(length, chunk):
            past, rows = slots.start, len(slots) if slots.start else self.first_chunk_rows(len(slots))
            padding = (0, rows - len(slots))  # no real row sees these, and later tokens overwrite them
            device.write("prefill.tokens", np.pad(self.tokens[past : slots.stop], padding))
            device.write("prefill.positions", self.positions(np.arange(past, past + rows)))
            device.write(
                "prefill.image_rows", np.pad(image_rows[past : slots.stop], padding, constant_values=-1)
            )
            device.write("prefill.last", np.array([len(slots) - 1]))
            device.write("prefill.past", np.array([past]))
            device.run("prefill", rows=rows, start=start, past=past, end=start + past, ring_at=past % ring)
            yield slots.stop

    def resume(self, cached: int) -> None:
        """Fills the KV cache past its first `cached` tokens by verify steps, whose verdicts are dropped."""
        tokens, rows = self.tokens, max(self._programs)
        for count in range(cached + 1, len(tokens), rows):
            self.tokens = tokens[:count]
            self.upload(batched=False)
            if drafts := tokens[count:-1][: rows - 1]:
                self.propose(drafts)
            self.step(len(drafts))
        self.tokens, self.state["passes"] = tokens, max(0, self.state["passes"])
        self.upload(batched=False)

    def step(self, drafts: int = 0) -> str:
        """Queues one pass of the target, in the smallest program with room for the drafts, and names it."""
        program = self._programs[min(rows for rows in self._programs if rows > drafts)]
        self.device.run(program)
        self.steps += 1
        return program

    def propose(self, drafts: list[int]) -> None:
        """Uploads drafts. Call it only straight after `collect`, when the host knows where the history ends."""
        self._write("history", np.array(drafts), len(self.tokens))
        self.set("drafts", len(drafts))

    def want_head_drafts(self, count: int) -> None:
        if count != self.state["head_drafts"]:
            self.set("head_drafts", count)

    def set(self, field: str, value: int) -> None:
        self.state[field] = value
        self._write("state", np.array([value]), word_of(STATE, field))

    def collect(self) -> list[int]:
        """Waits for the queued steps, reads back once, and returns the tokens that they added."""
        return self.commit_tokens(record(self.device.read("state"), STATE))

    def commit_tokens(self, state: np.void) -> list[int]:
        """Takes the accepted tokens from a state that was read back. The device has dropped the rest."""
        self.state = state
        new = np.arange(len(self.tokens), self.state["count"]) % RECENT
        tokens = self.state["recent_tokens"][new].tolist()
        self.tokens += tokens
        self.logprobs += self.state["recent_logprobs"][new].tolist()
        if self.state["status"] == Status.BAD_LOGITS:
            raise self._not_finite()
        if self.state["status"] == Status.NO_CHOICE:
            raise InputError(
                f"Every token is banned after {len(self.output)} tokens of output. "
                "Loosen banned_token_ids or no_repeat_ngram_size."
            )
        return tokens

    def _write(self, buffer: str, values: np.ndarray, at: int = 0) -> None:
        if self.batched:
            buffer, at = f"lanes.{buffer}", at + self.index * self.device.buffers[buffer].shape[0]
        self.device.write(buffer, values, at)

    def _not_finite(self) -> DeviceError:
        artifact = self.device.artifact
        dtype = artifact.manifest.dtype
        advice = f"Check the weights with `oar-build verify {artifact.path}`."
        if dtype == "fp16":
            advice = f"Values past 65,504 overflow in fp16. Run `{artifact.build_command(dtype='bf16')}`."
        elif dtype == "bf16":
            advice += f" If they are sound, try more precision: `{artifact.build_command(dtype='fp32')}`."
        return DeviceError(
            f"The logits are not finite at output token {len(self.output) + 1}, in {dtype}. {advice}"
        )
