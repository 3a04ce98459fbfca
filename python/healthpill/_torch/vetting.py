"""Decides on each update under on_failure="raise" and "skip"."""

import functools
import logging

from healthpill._native import DROPS_UNTIL_FAILURE, Role
from healthpill._recorder import Recorder
from healthpill._torch.agreement import Agreement

_log = logging.getLogger("healthpill")


class Vetting:
    def __init__(self, recorder: Recorder) -> None:
        self.skips = recorder.on_failure == "skip"
        self.has_dropped = False  # An update of the step under way.
        self._recorder = recorder
        self._agreement = Agreement(functools.partial(recorder.warn_once, "agreement"))
        self._bad_rank: int | None = None
        self._drops = 0
        self._drops_in_a_row = 0

    def is_bad(self, are_own_finite: bool) -> bool:
        """Whether any rank's gradients are, or were earlier in this step. It waits for all."""
        self._bad_rank = self._agreement.first_bad_rank(not are_own_finite)
        self.has_dropped |= self.skips and self._bad_rank is not None
        return self.has_dropped or self._bad_rank is not None

    def halt(self, step: int) -> None:
        """Raises TrainingFailure."""
        self._raise(f"The gradients of step {step} are not finite{self._where()}.")

    def end_step(self) -> None:
        has_dropped, self.has_dropped = self.has_dropped, False
        self._drops_in_a_row = self._drops_in_a_row + 1 if has_dropped else 0
        self._drops += has_dropped
        is_power_of_two = self._drops & (self._drops - 1) == 0
        if has_dropped and self._drops > 2 and is_power_of_two and self._recorder.rank == 0:
            _log.warning("healthpill: %d updates have been skipped so far", self._drops)

    def raise_if_stuck(self) -> None:
        if self._drops_in_a_row >= DROPS_UNTIL_FAILURE:
            self._drops_in_a_row = 0
            why = f"gradients of {DROPS_UNTIL_FAILURE} steps in a row were not finite"
            # The pills may not show that, as when they were another rank's.
            first = self._recorder.step - DROPS_UNTIL_FAILURE
            self._recorder.native.note_failure(
                first, "a parameter", Role.GRADIENT, False, f"the {why}", None
            )
            self._raise(f"The {why}.")

    def _where(self) -> str:
        return f" on rank {self._bad_rank}" if self._bad_rank else ""

    def _raise(self, otherwise: str) -> None:
        self._recorder.await_alarms()
        self._recorder.judge.raise_if_failed(otherwise)
