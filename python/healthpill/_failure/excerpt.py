"""The few steps of this rank from which its failure can be diagnosed, as a rank's file."""

import collections
import contextlib
import threading
from typing import Any

from healthpill import _wire
from healthpill._outbox import CAPACITY, RUN_UP_STEPS
from healthpill._rank_file import Framer
from healthpill._records import Inputs, Node, Outcome, Part, Urgency

# As the diagnosis has it, a streak of skipped steps can be a failure at these lengths.
_TELLING_STREAKS = range(4, 18)
_MOST_BYTES = 16 << 20
_MOST_STEPS_WITH_INPUTS = 6


class Excerpt:
    """Has each step that turned bad, with its run-up and the step after it; and of a divergence,
    the steps before the loss began to rise, and those before it was found.

    Any thread may call `note`. The other methods are for one thread at a time.
    """

    def __init__(self, trainer: Any) -> None:
        self._framer = Framer(trainer)
        self._forget_frames()

        self._lock = threading.RLock()  # Guards the rest. A signal's handler may flush anywhere.
        self._recent: collections.deque[Part] = collections.deque()
        self._recent_records = 0
        self._recent_ends = 0
        self._before_rise: list[Part] = []
        self._chosen: list[Part] = []
        self._inputs: dict[int, Inputs] = {}  # By step.
        self._steps_owed = 0
        self._skips_in_a_row = 0
        self._has_failed = False  # After a failure, only a halted step is diagnosed.
        self._has_diverged = False
        self.is_due = False  # Whether there are new steps to diagnose.

    def note(self, part: Part, urgency: Urgency) -> None:
        with self._lock:
            self._remember(part)
            has_ended = part.outcome != Outcome.PENDING
            if has_ended:
                is_skipped = part.outcome == Outcome.SKIPPED
                self._skips_in_a_row = self._skips_in_a_row + 1 if is_skipped else 0
                self._follow_loss(part)
            is_news = urgency == Urgency.TURNED_BAD or self._skips_in_a_row in _TELLING_STREAKS
            if part.outcome == Outcome.HALTED or (is_news and not self._has_failed):
                self._steps_owed = 2
                self._hold_inputs(part)
            if self._steps_owed:
                self._choose_recent()
                self._steps_owed -= has_ended
                self.is_due |= has_ended

    def note_end(self) -> None:
        """Training may have ended in the middle of a bad step, or at a skipped one."""
        with self._lock:
            if (self._steps_owed or self._skips_in_a_row) and not self._has_failed:
                self._choose_recent()
                self.is_due = True

    def file(self, nodes: list[Node], notes: list[Any], is_closed: bool) -> bytes:
        """`nodes` and `notes` are all so far."""
        with self._lock:
            parts, self._chosen = self._chosen, []
            self.is_due = False
        if sum(map(len, self._frames)) > _MOST_BYTES:
            self._forget_frames()
        while fresh := nodes[
            self._nodes_written : self._nodes_written + _wire.MOST_NODES_IN_A_BATCH
        ]:
            batch = _wire.Batch()
            _wire.add_nodes(batch, fresh, self._files_written)
            self._nodes_written += len(fresh)
            self._frames.append(self._framer.frame(batch.SerializeToString()))
        self._frames.append(self._framer.frame(_wire.encode(_wire.Batch(), [], notes)))
        self._frames += (self._framer.frame(_wire.encode(_wire.Batch(), [each])) for each in parts)
        last = self._framer.frame(_wire.Batch(closing=is_closed).SerializeToString())
        return b"".join([*self._frames, last])

    def note_health(self) -> None:
        with self._lock:
            if not self._steps_owed and not self.is_due:
                self._inputs.clear()

    def note_divergence(self) -> None:
        """Starts a new excerpt. A later NaN is still reported."""
        self._forget_frames()

    def note_failure(self, step: int) -> Inputs | None:
        """Starts afresh, and returns that step's inputs."""
        self._forget_frames()
        with self._lock:
            inputs = self._inputs.get(step)
            self._has_failed = True
            if not any(part.outcome == Outcome.HALTED for part in self._chosen):
                self._chosen, self._inputs, self._steps_owed, self.is_due = [], {}, 0, False
            return inputs

    def _follow_loss(self, part: Part) -> None:
        if part.divergence and not (self._has_diverged or self._has_failed):
            self._has_diverged = self.is_due = True
            self._chosen += self._before_rise
            self._choose_recent()
        if part.rising_since is None:
            self._before_rise = []
        elif part.rising_since == part.step:
            self._before_rise = list(self._recent)

    def _forget_frames(self) -> None:
        self._frames: list[bytes] = []
        self._nodes_written = 0
        self._files_written: set[str] = set()

    def _remember(self, part: Part) -> None:
        self._recent.append(part)
        self._recent_records += len(part.records)
        self._recent_ends += part.outcome != Outcome.PENDING
        while self._recent_ends > RUN_UP_STEPS + 1 or self._recent_records > CAPACITY:
            oldest = self._recent.popleft()
            self._recent_records -= len(oldest.records)
            self._recent_ends -= oldest.outcome != Outcome.PENDING

    def _choose_recent(self) -> None:
        self._chosen += self._recent
        self._recent.clear()
        self._recent_records = self._recent_ends = 0

    def _hold_inputs(self, part: Part) -> None:
        if part.inputs and len(self._inputs) < _MOST_STEPS_WITH_INPUTS:
            with contextlib.suppress(RuntimeError):  # A GPU may have no room for the copies.
                part.inputs.hold()
                self._inputs[part.step] = part.inputs
