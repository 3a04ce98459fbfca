"""Gathers a trainer's tensors into steps. Every framework's client is built on it."""

import contextlib
import logging
import operator
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from healthpill import _lifetime, _wire
from healthpill._arrays import read
from healthpill._failure.judge import Judge
from healthpill._lifetime import FLUSH_SECONDS
from healthpill._link import Link
from healthpill._native import Pill, Reading, Record
from healthpill._outbox import MOST_PROBES
from healthpill._records import (
    MOST_TENSORS_IN_A_PROBE,
    Inputs,
    Inquiry,
    Node,
    Outcome,
    Part,
    Probe,
    ProbeKind,
    Question,
    Role,
)
from healthpill._settings import Settings

_log = logging.getLogger("healthpill")

# A step that is this large or this slow goes in parts: it may never end.
_MOST_RECORDS_IN_A_PART = 4096
_LONGEST_PART_SECONDS = 1
_LONGEST_GPU_PART_SECONDS = 0.1  # Only a part that has been cut is looked at for bad pills.
_MOST_BAD_TENSORS_REMEMBERED = 1 << 18
_LEAST_CLOSING_SECONDS = 0.1
_KNOWN_KINDS = operator.attrgetter("known_kinds")


class Recorder:
    """Thread-safe. Nothing here raises for a tensor."""

    def __init__(self, settings: Settings, step: int = 0) -> None:
        self._settings = settings
        self._warned: set[str] = set()

        # Any thread appends, with no lock. Only `_cut` removes, from the front.
        self._records: list[Record] = []
        self._bad_tensors: set[tuple[str, int, int]] = set()  # Name, role and kinds.
        self._has_turned_bad = False  # In records that have not been sent.
        self._is_gathering = False
        self.is_disowned = False
        self.inputs: Inputs | None = None  # Of this step.
        # Called at exit, with whether an exception went uncaught.
        self.at_exit: weakref.WeakMethod[Any] | None = None

        self._lock = threading.RLock()  # Guards the rest.
        self._waiting_since: float | None = None  # When the link first saw those records.
        self._questions: list[Question] = []
        self._probes: list[Probe] = []
        self._first_order = 0
        self._has_parts = False
        self._all_records = 0
        self._highest_step: int | None = None  # That has records.
        self._nodes: dict[str, Node] = {}
        self._closed = settings.disabled
        self.step = step
        self.watching = False  # Whether this step's tensors are wanted.
        self.begin_step(step)

        self._link = None
        self.judge = Judge(settings)
        if not settings.disabled:
            self._link = self.judge.link = Link(settings, self._cut_if_slow, self.judge.note)
            self._link.start()
            _lifetime.enrol(self)

    @property
    def saves_inputs(self) -> bool:
        return self._settings.logdir is not None

    @property
    def wants_all(self) -> bool:
        return self._settings.include is None

    @property
    def dropped(self) -> int:
        return self._link.dropped if self._link else 0

    def wants(self, name: str) -> bool:
        include = self._settings.include
        return include is None or include.search(name) is not None

    def watches(self, step: int) -> bool:
        return not self._closed and step % self._settings.every == 0

    def begin_step(self, step: int) -> None:
        """Ends the open step first, if it is another."""
        step = operator.index(step)
        if not -(2**63) <= step < 2**63:
            raise ValueError(f"the step {step} does not fit in 64 bits")
        with self._lock:
            if step != self.step:
                self.end_step(Outcome.UNKNOWN)
            if not self._has_parts and not self._records:
                # A step that is taken up again needs orders that it cannot have used.
                is_new = self._highest_step is None or step > self._highest_step
                self._first_order = 0 if is_new else self._all_records
            self.step = step
            self.watching = self.watches(step)

    def end_step(self, outcome: Outcome, overflow: Pill | None = None) -> None:
        """`overflow` is a flag's pill. Unless the flag is zero, the step was skipped."""
        with self._lock:
            if self._records or self._has_parts:
                self._cut(outcome, overflow)
            self._has_parts = False
            self._questions = []
            self.inputs = None

    def read(self, name: str, tensor: object) -> Reading | str:
        """The tensor's reading, or why there is none."""
        try:
            return read(tensor)
        except Exception as error:
            return self.note_unreadable(name, error)

    def note_unreadable(self, name: str, error: Exception) -> str:
        """Returns what to record in place of the tensor's reading."""
        self.warn_once("unreadable", f"{name!r} gets no pill: {error}")
        return str(error)

    def record(self, name: str, role: Role, tensor: object) -> None:
        if self.watching and self.wants(name):
            self.add(Record(name, role, self.read(name, tensor), None))

    def add(self, record: Record) -> None:
        """One that is known to have newly turned bad leaves the process before this returns."""
        self._records.append(record)
        if record.known_kinds:
            self._note_bad(record)
            self._send_if_bad()
        if len(self._records) >= _MOST_RECORDS_IN_A_PART:
            self._cut_pending()

    def add_all(self, records: list[Record]) -> None:
        for record in filter(_KNOWN_KINDS, records):
            self._note_bad(record)
        for start in range(0, len(records), _MOST_RECORDS_IN_A_PART):
            self._records.extend(records[start : start + _MOST_RECORDS_IN_A_PART])
            if len(self._records) >= _MOST_RECORDS_IN_A_PART:
                self._cut_pending()
        self._send_if_bad()

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """No user's code runs in this block, so bad records can wait for its end."""
        self._is_gathering = True
        try:
            yield
        finally:
            self._is_gathering = False
            self._send_if_bad()

    def ask(self, inquiry: Inquiry, tensor: str | None) -> None:
        """About the record that is added next. `tensor` is as in a Question."""
        with self._lock:
            order = self._first_order + len(self._records)
            self._questions.append(Question(order, tensor, inquiry))

    def probe(
        self,
        kind: ProbeKind,
        tensors: Sequence[tuple[str, Reading | str]],
        loss_function: str = "",
        activation: str = "",
    ) -> None:
        """Of too many tensors it takes an even sample, and with an unreadable one nothing."""
        sample = tensors[:: 1 + len(tensors) // MOST_TENSORS_IN_A_PROBE]
        read = [(name, each) for name, each in sample if isinstance(each, Reading) and each.pill]
        with self._lock:
            if read and len(read) == len(sample) and len(self._probes) < MOST_PROBES:
                self._probes.append(Probe(self.step, kind, read, loss_function, activation))

    def describe(self, node: Node) -> None:
        with self._lock:
            if self._link and self._nodes.get(node.name) != node:
                self._nodes[node.name] = node
                self._link.describe(node)

    def count_alarms(self) -> int:
        """How often something has spiked or turned bad, as far as pills have come."""
        self._cut_pending()
        return self._link.alarms if self._link else 0

    def await_alarms(self) -> None:
        """Waits briefly until whatever is known to have turned bad is out of the process."""
        self._cut_pending()
        if self._link and not self._closed:
            self._link.await_alarms(self.step)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("healthpill: %s", message)

    def note_blind_spot(self, text: str) -> None:
        """Tells the user and the diagnosis, once, of something that cannot be seen."""
        if text not in self._warned and self._link:
            self._link.tell(blind_spots=[_wire.utf8(text)])
        self.warn_once(text, text)

    def flush(self) -> bool:
        """Whether all that there is to send was stored, within five seconds."""
        self._cut_pending()
        return self._link is None or self._link.flush(FLUSH_SECONDS)

    def flush_held_steps_too(self, seconds: float) -> None:
        if self._link is not None:
            self._cut_pending()
            self._link.release_held_steps(and_later_ones=False)
            self._link.flush(seconds)

    def close(self, failed: bool = False) -> None:
        """After a failure, the steps that `send_every` has held back are sent too."""
        self.seal(failed)
        self.disconnect(FLUSH_SECONDS)

    def close_with(self, owner: object) -> None:
        """Closes once nothing refers to the owner."""

        def close_in_background() -> None:
            # The garbage collector may run on any thread, even on the one that closing waits for.
            if not self._closed:
                threading.Thread(target=self.close, name="healthpill-close", daemon=True).start()

        weakref.finalize(owner, close_in_background).atexit = False

    def seal(self, failed: bool) -> None:
        with self._lock:
            if self._closed or self._link is None:
                return
            self.end_step(Outcome.UNKNOWN)
            self._closed = True
            self.watching = False
            if failed:
                self._link.release_held_steps(and_later_ones=True)

    def disconnect(self, seconds: float) -> None:
        if self._link is None:
            return
        deadline = time.monotonic() + seconds
        try:
            self._link.settle(seconds / 2)
            self.judge.finish()
        finally:
            self._link.close(max(deadline - time.monotonic(), _LEAST_CLOSING_SECONDS))

    def disown(self) -> None:
        """In a forked child, which has neither the link's thread nor whoever held a lock."""
        self._lock = threading.RLock()
        self._link = self.at_exit = None
        self.judge = Judge(self._settings)
        self._closed = self.is_disowned = True
        self.watching = False

    def _note_bad(self, record: Record) -> None:
        key = (record.name, record.role, record.known_kinds or 0)
        if key not in self._bad_tensors and len(self._bad_tensors) < _MOST_BAD_TENSORS_REMEMBERED:
            self._bad_tensors.add(key)
            self._has_turned_bad = True

    def _send_if_bad(self) -> None:
        if self._has_turned_bad and not self._is_gathering:
            self._has_turned_bad = False
            self.await_alarms()

    def _cut_pending(self) -> None:
        with self._lock:
            if self._records:
                self._cut(Outcome.PENDING)

    def _cut(self, outcome: Outcome, overflow: Pill | None = None) -> None:
        part = Part(self.step, self._first_order, self._records.copy(), outcome, overflow)
        part.questions, self._questions = self._questions, []
        part.probes, self._probes = self._probes, []
        part.inputs = self.inputs
        del self._records[: len(part.records)]
        self._waiting_since = None
        self._has_parts = True
        self._first_order += len(part.records)
        self._all_records = max(self._all_records + len(part.records), self._first_order)
        if self._highest_step is None or self.step > self._highest_step:
            self._highest_step = self.step
        if self._link and not self._closed:
            self._link.send(part)

    def _cut_if_slow(self) -> None:
        # The lock's holder may be waiting for this thread: a signal's handler flushes anywhere.
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._waiting_since is None:
                self._waiting_since = time.monotonic() if self._records else None
                return
            is_on_gpu = self._records[-1].known_kinds is None
            longest = _LONGEST_GPU_PART_SECONDS if is_on_gpu else _LONGEST_PART_SECONDS
            if time.monotonic() - self._waiting_since > longest:
                self._cut(Outcome.PENDING)
        finally:
            self._lock.release()
