"""A round of decoding: draft, verify, roll back. Plain decoding is the case of no draft.

The device accepts, rolls back and stops by itself, so the host queues as far ahead as it usefully can.
"""

from collections.abc import Mapping, Sequence

from .lane import Lane, program_rows
from .speculation.controller import Pacer
from .speculation.drafter import Drafter

MAX_ROWS_A_ROUND = 80  # of cache: four queued verifications of 16 rows, and a draft block beyond them


def round_alone(lane: Lane, drafters: Sequence[Drafter], pacer: Pacer) -> None:
    """Reads back once. The first drafter that has a draft takes the round."""
    started = pacer.clock()
    for drafter in drafters:
        drafter.follow()
    allowed = [drafter for drafter in drafters if pacer.allows(drafter.name)]
    ahead = 1 if any(drafter.expectant for drafter in allowed) else min(lane.device.queue_depth, lane.room)

    for drafter in allowed:
        if drafts := drafter.draft():
            passes = [lane.step(drafts)]
            if drafter.on_device:
                passes += [lane.step(drafter.draft()) for _ in range(ahead // 2 - 1)]
            tokens = lane.collect()
            pacer.record(drafter.name, tuple(passes), len(tokens), pacer.clock() - started)
            return

    for _ in range(ahead):
        lane.step()
    lane.collect()
    pacer.record_plain(ahead, pacer.clock() - started)


def queue_shared(lanes: Mapping[Lane, Sequence[Drafter]]) -> int:
    """Queues steps for seated lanes, and returns how many: few, so that a lane which ends is soon refilled.

    A step costs the same however many of its rows are used, so the spare ones carry drafts unpaced.
    """
    device = next(iter(lanes)).device
    spare = program_rows(device, "lanes") - len(lanes)
    guesses: dict[Lane, list[int]] = {}
    wishes = dict.fromkeys(lanes, 0)
    for lane, drafters in lanes.items() if spare else ():
        if guess := next(filter(None, (drafter.offer() for drafter in drafters)), None):
            guesses[lane] = guess
        wishes[lane] = len(guess) if guess else max((drafter.head_drafts for drafter in drafters), default=0)
    expectant = spare and any(drafter.expectant for drafters in lanes.values() for drafter in drafters)

    for served, lane in enumerate(sorted(wishes, key=wishes.__getitem__)):
        count = min(wishes[lane], spare // (len(wishes) - served))
        spare -= count
        lane.want_head_drafts(0 if lane in guesses else count)
        if count and lane in guesses:
            lane.propose(guesses[lane][:count])

    steps = 1 if expectant or guesses else min(-(-device.queue_depth // 2), max(lane.room for lane in lanes))
    for _ in range(steps):
        for _ in range(max(lane.state["head_drafts"] for lane in lanes)):
            device.run("lanes_draft")
        device.run("lanes")
    return steps
