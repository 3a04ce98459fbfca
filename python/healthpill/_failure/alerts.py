"""Logs warnings while the job runs: each at once, and on only one of its ranks."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterable

from healthpill import _native
from healthpill._diagnosis import printable
from healthpill._failure import disk, election, program
from healthpill._failure.judge import Judge
from healthpill._settings import Settings

_log = logging.getLogger("healthpill")

_POLL_SECONDS = 0.05
_FINISHING_SECONDS = 1

# Rank 0 compares the ranks' files, at pauses that double, and that leave its machine mostly idle.
_FIRST_PAUSE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300
_PAUSE_PER_WORK = 50
_KINDS_OF_A_JOB = ("same_data", "replica_drift", "silent_rank", "overlap", "spike")


class Alerts:
    """It works on a thread of its own, since the ranks agree through the logdir."""

    def __init__(self, settings: Settings, recorder: _native.Recorder, judge: Judge) -> None:
        self.first_step = recorder.step  # Of this attempt.
        self._settings = settings
        self._recorder = recorder
        self._judge = judge
        self._waiting: queue.SimpleQueue[_native.Warning | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="healthpill-alerts", daemon=True)
        self._keys: set[str] = set()  # Of the warnings that have been dealt with.
        self._compared_step: int | None = None

    def start(self) -> None:
        self._thread.start()

    def take(self, warnings: Iterable[_native.Warning]) -> None:
        for warning in warnings:
            self._waiting.put(warning)

    def finish(self) -> None:
        self._waiting.put(None)
        if self._thread.is_alive():
            self._thread.join(_FINISHING_SECONDS)

    def _work(self) -> None:
        settings = self._settings
        compares_ranks = bool(settings.logdir) and settings.rank == 0 and settings.ranks > 1
        pause: float = _FIRST_PAUSE_SECONDS
        due = time.monotonic() + pause
        while True:
            try:
                timeout = max(0, due - time.monotonic()) if compares_ranks else None
                if (warning := self._waiting.get(timeout=timeout)) is None:
                    return
                self._warn(warning.kind, warning.key, f"rank {settings.rank}, {warning.text}")
            except queue.Empty:
                start = time.monotonic()
                if self._compare_ranks():
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                due = time.monotonic() + max(pause, _PAUSE_PER_WORK * (time.monotonic() - start))

    def _compare_ranks(self) -> bool:
        """Returns whether there were new steps to look at."""
        step, earlier = self._recorder.step, self._compared_step
        if step in (self.first_step, earlier) or self._judge.has_failed():
            return False
        self._compared_step = step
        with contextlib.suppress(Exception):  # The last report will say what is wrong.
            for each in program.diagnose_job(self._settings)["warnings"]:
                kind, is_current = each["kind"], each["step"] >= self.first_step
                if kind in _KINDS_OF_A_JOB and each["is_confirmed"] and is_current:
                    where = f", step {each['step']}: {each['tensor']}" if each["tensor"] else ""
                    key = _native.warning_key(kind, kind == "spike", each["found_step"])
                    self._warn(kind, key, f"rank {each['rank']}{where} {each['message']}")
        return True

    def _warn(self, kind: str, key: str, text: str) -> None:
        while (has_failed := self._judge.has_failed()) is None:
            time.sleep(_POLL_SECONDS)
        if has_failed or key in self._keys:
            return
        self._keys.add(key)
        with contextlib.suppress(TimeoutError):
            if not disk.in_time(lambda: election.is_first_to_warn(key, self._settings)):
                return
        _log.warning("healthpill: warning (%s): %s", kind, printable(text))
