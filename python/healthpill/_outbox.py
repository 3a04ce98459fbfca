"""Decides which steps are sent, and which are dropped when too many wait."""

import collections
from collections.abc import Callable
from dataclasses import dataclass

from healthpill import _native
from healthpill._records import Outcome, Part, Probe, Urgency

# Sizes count records, and each part as 16 more. A record takes some 400 bytes.
CAPACITY = 1 << 17
_PART_OVERHEAD = 16

RUN_UP_STEPS = 8
MOST_PROBES = 256  # That wait for a part to go with.
_UNDROPPABLE_PARTS = 64  # The first that turned bad, among those that wait.
_MOST_CAUSES_OF_A_LINE = 256  # A value that is always absorbed may turn bad in every other step.


@dataclass(slots=True, eq=False)
class _Slip:
    part: Part
    urgency: Urgency
    released: bool = False

    @property
    def size(self) -> int:
        return len(self.part.records) + _PART_OVERHEAD


class Outbox:
    """Not thread-safe. It never waits for a GPU."""

    def __init__(
        self,
        every: int,
        send_every: int,
        capacity: int = CAPACITY,
        on_part: Callable[[Part, Urgency], None] = lambda *_: None,
    ) -> None:
        """`on_part` is told of each part once its pills are known, whether or not it is sent."""
        self._on_part = on_part
        self._every = every
        self._send_every = send_every
        self._capacity = capacity
        self._triage = _native.Triage()
        self._sends_all = False
        self._causes_sent: collections.Counter[object] = collections.Counter()
        self._probes = collections.deque[Probe](maxlen=MOST_PROBES)
        self._unsorted: collections.deque[Part] = collections.deque()
        self._recent: collections.deque[_Slip] = collections.deque()  # Released or not.
        self._recent_size = 0
        self._recent_steps = 0
        self._queue: collections.deque[_Slip] = collections.deque()
        self._last_dropped_step: int | None = None
        self.size = 0
        self.alarms = 0  # How many parts were not healthy.
        self.dropped_steps = 0
        self.dropped_records = 0

    @property
    def is_sorted(self) -> bool:
        return not self._unsorted

    def put(self, part: Part) -> None:
        self._unsorted.append(part)
        self.sort()

    def sort(self, give_up: bool = False) -> None:
        """Takes in the parts whose pills have come; or all, with failures for the other pills."""
        while self._unsorted and (give_up or _is_ready(self._unsorted[0])):
            part = self._unsorted.popleft()
            self._answer(part)
            self._probes += filter(_is_probe_ready, part.probes)
            part.probes = []
            urgency = self._judge(part)
            self._on_part(part, urgency)
            part.inputs = None
            self._admit(_Slip(part, Urgency.TURNED_BAD if part.divergence else urgency))

    def release_held_steps(self, and_later_ones: bool) -> None:
        """Those that `send_every` has held back. Later ones include those that a GPU still owes."""
        self._sends_all |= and_later_ones
        self._release_recent()

    def take(self, most: int) -> list[Part]:
        """The oldest parts, of about this size together."""
        parts = []
        while self._queue and most > 0:
            slip = self._queue.popleft()
            self.size -= slip.size
            most -= slip.size
            parts.append(slip.part)
        return parts

    def count_as_dropped(self, part: Part) -> None:
        self.dropped_records += len(part.records)
        self.dropped_steps += part.step != self._last_dropped_step
        self._last_dropped_step = part.step

    def _judge(self, part: Part) -> Urgency:
        urgency = Urgency(self._triage.judge(part.step, part.records))
        if _was_skipped(part):
            part.outcome = Outcome.SKIPPED
            urgency = max(urgency, Urgency.SUSPECT)
        if part.outcome != Outcome.PENDING:
            trend = self._triage.end_step(part.step)
            part.rising_since, part.divergence = trend.rising_since, trend.divergence
            if trend.is_suspect:
                urgency = max(urgency, Urgency.SUSPECT)
        return Urgency.TURNED_BAD if part.outcome == Outcome.HALTED else urgency

    def _answer(self, part: Part) -> None:
        questions, part.questions = part.questions, []
        for question in questions:
            cause = question.inquiry.conclude() if question.inquiry.is_ready() else None
            if cause is None or question.tensor is None:
                continue
            site = (cause.op, *cause.frames[:1])
            self._causes_sent[site] += 1
            if self._causes_sent[site] <= _MOST_CAUSES_OF_A_LINE:
                part.causes.append((question.order, question.tensor, cause))

    def _admit(self, slip: _Slip) -> None:
        step = slip.part.step
        raises_alarm = slip.urgency > Urgency.HEALTHY
        if self._recent and self._recent[-1].part.step == step:
            slip.urgency = max(slip.urgency, self._recent[-1].urgency)
        self._remember(slip)
        if raises_alarm:
            self.alarms += 1
            for earlier in self._recent:
                least = slip.urgency if earlier.part.step == step else Urgency.SUSPECT
                earlier.urgency = max(earlier.urgency, least)
            self._release_recent()
        elif slip.urgency > Urgency.HEALTHY or self._is_due(step):
            self._release(slip)
            self._make_room()

    def _is_due(self, step: int) -> bool:
        return self._sends_all or step // self._every % self._send_every == 0

    def _release_recent(self) -> None:
        for slip in self._recent:
            self._release(slip)
        self._make_room()

    def _remember(self, slip: _Slip) -> None:
        recent = self._recent
        self._recent_steps += not recent or recent[-1].part.step != slip.part.step
        self._recent_size += slip.size
        recent.append(slip)
        while len(recent) > 1 and (
            self._recent_steps > RUN_UP_STEPS + 1 or self._recent_size > self._capacity
        ):
            oldest = recent.popleft()
            self._recent_size -= oldest.size
            self._recent_steps -= oldest.part.step != recent[0].part.step

    def _release(self, slip: _Slip) -> None:
        if not slip.released:
            slip.released = True
            slip.part.probes = list(self._probes)
            self._probes.clear()
            self._queue.append(slip)
            self.size += slip.size

    def _make_room(self) -> None:
        while self.size > self._capacity and (slip := self._least_needed()):
            self._queue.remove(slip)
            self.size -= slip.size
            self.count_as_dropped(slip.part)

    def _least_needed(self) -> _Slip | None:
        """The oldest healthy part. Of the others it is the newest, since causes come first."""
        for urgency, slips in (
            (Urgency.HEALTHY, iter(self._queue)),
            (Urgency.SUSPECT, reversed(self._queue)),
        ):
            for slip in slips:
                if slip.urgency == urgency:
                    return slip
        return self._queue[-1] if len(self._queue) > _UNDROPPABLE_PARTS else None


def _is_ready(part: Part) -> bool:
    overflow = part.overflow
    return (
        (overflow is None or _native.is_ready(overflow))
        and _native.are_ready(part.records)
        and all(question.inquiry.is_ready() for question in reversed(part.questions))
        and all(map(_is_probe_ready, part.probes))
    )


def _is_probe_ready(probe: Probe) -> bool:
    return all(reading.kinds is not None for _, reading in probe.tensors)


def _was_skipped(part: Part) -> bool:
    if part.overflow is None or not _native.is_ready(part.overflow):
        return part.outcome == Outcome.SKIPPED
    try:
        return not part.overflow.zero
    except RuntimeError:  # The GPU has failed, as the part's records say.
        return False
