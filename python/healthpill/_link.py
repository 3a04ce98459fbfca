"""Sends what waits in the outbox, on a thread of its own, through any outage."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from healthpill import _wire
from healthpill._outbox import CAPACITY, Outbox
from healthpill._records import Node, Part, Urgency
from healthpill._settings import Settings
from healthpill._transport import TransportError, transport_for

_log = logging.getLogger("healthpill")

_BATCH_SIZE = CAPACITY // 8
_PAUSE = 0.1  # Seconds between batches, unless there is reason to hurry.
_PATIENCE = 1.0  # Seconds that one failure's pills may keep the trainer waiting.


class Link:
    """Thread-safe."""

    def __init__(
        self, settings: Settings, tick: Callable[[], None], on_part: Callable[[Part, Urgency], None]
    ) -> None:
        """`tick` is called now and then, on the link's thread. `on_part` is as for an Outbox."""
        self._tick = tick
        self._transport = transport_for(settings, _wire.introduce(settings))
        self._hurry = threading.Event()
        self._stopped = threading.Event()
        self._has_warned = threading.Lock()

        self._changed = threading.Condition()  # Guards the rest.
        self._outbox = Outbox(settings.every, settings.send_every, on_part=on_part)
        self.nodes: list[Node] = []  # Only grows.
        self.notes: list[Any] = []  # Small batches. Only grows.
        self._notes_sent = 0
        self._unacknowledged: list[Part] = []
        self._reported_drops = 0
        self._is_down = False
        self._is_closing = False
        self._has_closed = False
        self._patience = _PATIENCE
        self._awaited_alarms = 0
        self._awaited_step: int | None = None

        self._thread = threading.Thread(target=self._run, name="healthpill", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def alarms(self) -> int:
        return self._outbox.alarms

    @property
    def dropped(self) -> int:
        return self._outbox.dropped_records

    def describe(self, node: Node) -> None:
        with self._changed:
            self.nodes.append(node)

    def tell(self, **fields: Any) -> None:
        """Queues a small Batch with these fields, such as a blind spot."""
        with self._changed:
            self.notes.append(_wire.Batch(**fields))

    def send(self, part: Part) -> None:
        with self._changed:
            alarms = self._outbox.alarms
            self._outbox.put(part)
            if self._outbox.alarms > alarms or self._outbox.size > _BATCH_SIZE // 4:
                self._hurry.set()
        if self.dropped:
            self._warn("is not keeping up")

    def release_held_steps(self, and_later_ones: bool) -> None:
        with self._changed:
            self._outbox.release_held_steps(and_later_ones)

    def await_alarms(self, step: int) -> None:
        """Waits briefly until the parts that have raised an alarm are out of the process. It never
        waits for a GPU, nor for a transport that is known to be down."""
        with self._changed:
            self._outbox.sort()
            if self._awaited_alarms == self.alarms:
                return
            self._awaited_alarms, self._awaited_step = self.alarms, step
            start = time.monotonic()
            self._wait_until(lambda: self._is_down or not self._has_parts(), self._patience)
            self._patience -= time.monotonic() - start

    def settle(self, seconds: float) -> None:
        """Waits for the pills that a GPU owes. Those that do not come become failures, so that a
        hung GPU does not take with it the pills that it has delivered."""
        with self._changed:
            self._wait_until(lambda: self._outbox.is_sorted, seconds)
            self._outbox.sort(give_up=True)

    def flush(self, seconds: float) -> bool:
        """Whether everything was stored in time."""
        with self._changed:
            return self._wait_until(self._is_idle, seconds)

    def close(self, seconds: float) -> None:
        """Drops what is not stored in time."""
        with self._changed:
            self._is_closing = True
            try:
                self._wait_until(
                    lambda: self._is_idle() and (self._has_closed or self._is_down), seconds
                )
            finally:
                self._stopped.set()
                self._hurry.set()
                self._outbox.sort(give_up=True)
                for part in self._unacknowledged + self._outbox.take(self._outbox.size):
                    self._outbox.count_as_dropped(part)
                self._unacknowledged = []
                self._transport.cancel()
        if self.dropped:
            self._warn(f"did not acknowledge {self.dropped} records in time")
        self._thread.join(0.2)

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        self._outbox.sort()
        while not condition() and not self._stopped.is_set():
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._hurry.set()
            self._changed.wait(min(left, 0.01))
            self._outbox.sort()
        return condition()

    def _has_parts(self) -> bool:
        return bool(self._outbox.size or self._unacknowledged)

    def _is_idle(self) -> bool:
        return (
            self._outbox.is_sorted
            and not self._has_parts()
            and self._reported_drops == self.dropped
            and self._notes_sent == len(self.notes)
        )

    def _warn(self, trouble: str) -> None:
        if self._has_warned.acquire(blocking=False):
            _log.warning(
                "healthpill: %s %s. Training goes on. Steps wait for it, and those that have to be "
                "dropped are counted; this is the only warning.",
                self._transport.name,
                trouble,
            )

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._transport.connect()
                self._keep_sending()
            except Exception as error:  # Nobody else would send, or say why not.
                if not self._stopped.is_set():
                    is_explained = isinstance(error, TransportError)
                    self._warn(str(error) if is_explained else f"cannot be sent to ({error!r})")
                with self._changed:
                    self._is_down = True
                    self._changed.notify_all()
                self._stopped.wait(self._transport.retry_seconds)
        with self._changed:
            last = _wire.Batch(drops=self._drops(), closing=True)
        self._transport.close(b"" if self._has_closed else last.SerializeToString())

    def _keep_sending(self) -> None:
        nodes_sent = 0
        files_sent: set[str] = set()
        sent_at = time.monotonic()
        self._is_down = False
        while not self._stopped.is_set():
            self._hurry.clear()
            self._tick()
            while len(self.nodes) - nodes_sent > _wire.MOST_NODES_IN_A_BATCH:
                batch, end = _wire.Batch(), nodes_sent + _wire.MOST_NODES_IN_A_BATCH
                _wire.add_nodes(batch, self.nodes[nodes_sent:end], files_sent)
                self._transport.send(batch.SerializeToString())
                nodes_sent = end
            with self._changed:
                self._outbox.sort()
                parts = self._unacknowledged or self._outbox.take(_BATCH_SIZE)
                self._unacknowledged = parts
                nodes, notes = self.nodes[nodes_sent:], self.notes[self._notes_sent :]
                if len(nodes) > _wire.MOST_NODES_IN_A_BATCH:
                    continue
                is_last = self._is_closing and self._outbox.is_sorted and not self._outbox.size
                batch = _wire.Batch(drops=self._drops(), closing=is_last and not self._has_closed)
            has_news = batch.closing or batch.drops.tensors > self._reported_drops
            is_overdue = time.monotonic() - sent_at > self._transport.heartbeat_seconds
            if parts or notes or has_news or is_overdue:
                _wire.add_nodes(batch, nodes, files_sent)
                self._transport.send(_wire.encode(batch, parts, notes))
                nodes_sent += len(nodes)
                sent_at = time.monotonic()
                self._note_stored(batch, parts, len(notes))
            if self._outbox.size < _BATCH_SIZE // 4:
                self._hurry.wait(_PAUSE)

    def _drops(self) -> dict[str, int] | None:
        return (
            {"steps": self._outbox.dropped_steps, "tensors": self.dropped} if self.dropped else None
        )

    def _note_stored(self, batch: Any, parts: list[Part], notes: int) -> None:
        with self._changed:
            self._unacknowledged = []
            self._reported_drops = batch.drops.tensors
            self._notes_sent += notes
            self._has_closed |= batch.closing
            if parts and parts[-1].step != self._awaited_step and not self._outbox.size:
                self._patience = _PATIENCE
            self._changed.notify_all()
