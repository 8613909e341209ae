"""A round of decoding: draft, verify, roll back the KV cache. Plain decoding is the case of no draft.

The rollback is on the device: the `Verify` kernel (oar_plugins/stepping.py) advances the sequence's length over the
accepted drafts only, and later steps overwrite the rest. It also stops the sequence, so the host can queue ahead.
"""

from collections.abc import Mapping

from .lane import Lane
from .speculation.controller import SpeculationController
from .speculation.drafter import Drafter

MAX_ROWS_A_ROUND = 80  # of KV cache: four queued verifications of 16 rows, and a draft block beyond them


def round_alone(lane: Lane, drafters: list[Drafter], controller: SpeculationController) -> None:
    """Decodes at batch size 1 up to one read-back, with the first drafter that has a draft."""
    started = controller.clock()
    for drafter in drafters:
        drafter.follow()
    allowed = [drafter for drafter in drafters if controller.allows(drafter.name)]
    ahead = (
        1 if any(drafter.expects_draft for drafter in allowed) else min(lane.device.queue_depth, lane.room)
    )

    for drafter in allowed:
        if drafts := drafter.draft():
            passes = [lane.step(drafts)]
            if drafter.on_device:
                passes += [lane.step(drafter.draft()) for _ in range(ahead // 2 - 1)]
            tokens = lane.collect()
            controller.record(drafter.name, tuple(passes), len(tokens), controller.clock() - started)
            return

    for _ in range(ahead):
        lane.step()
    lane.collect()
    controller.record_plain(ahead, controller.clock() - started)


def queue_batch(lanes: Mapping[Lane, list[Drafter]]) -> int:
    """Queues steps for a batch, and returns how many: few, so that a lane which ends is soon refilled.

    A step costs the same however many of its rows are used, so the spare ones carry drafts, with no controller.
    """
    device = next(iter(lanes)).device
    spare = device.capabilities.batch_rows - len(lanes)
    guesses: dict[Lane, list[int]] = {}
    wishes = dict.fromkeys(lanes, 0)
    for lane, drafters in lanes.items() if spare else ():
        if guess := next(filter(None, (drafter.offer() for drafter in drafters)), None):
            guesses[lane] = guess
        wishes[lane] = len(guess) if guess else max((drafter.head_drafts for drafter in drafters), default=0)
    expects_draft = spare and any(
        drafter.expects_draft for drafters in lanes.values() for drafter in drafters
    )

    for served, lane in enumerate(sorted(wishes, key=wishes.__getitem__)):
        count = min(wishes[lane], spare // (len(wishes) - served))
        spare -= count
        lane.want_head_drafts(0 if lane in guesses else count)
        if count and lane in guesses:
            lane.propose(guesses[lane][:count])

    steps = (
        1 if expects_draft or guesses else min(-(-device.queue_depth // 2), max(lane.room for lane in lanes))
    )
    for _ in range(steps):
        for _ in range(max(lane.state["head_drafts"] for lane in lanes)):
            device.run("lanes_draft")
        device.run("lanes")
    return steps
