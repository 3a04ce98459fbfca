"""Keeps each step's model inputs until it is known whether the step went wrong."""

import contextlib
import threading
from typing import Any, BinaryIO, Protocol

from healthpill import _native

_MOST_HELD_STEPS = 6


class SavedFailure(Protocol):
    unsaved: list[str]  # A sentence for each op or block that it lacks.

    def save(self, file: BinaryIO) -> None: ...


class Inputs(Protocol):
    """What a model, and its ops and blocks, were given in one step."""

    def hold(self) -> None:
        """Keeps them as they are now, since the step has turned bad."""

    def save(self, file: BinaryIO) -> None: ...

    def has_batch(self) -> bool:
        """Whether `save` has anything to write."""

    def failure(self, run: str, origin: dict[str, Any]) -> SavedFailure | None:
        """For `healthpill replay`."""


class KeptInputs:
    """Thread-safe."""

    def __init__(self, recorder: _native.Recorder) -> None:
        self._recorder = recorder
        self._lock = threading.RLock()  # Guards these two, which are by step.
        self._unjudged: dict[int, Inputs] = {}
        self._held: dict[int, Inputs] = {}

    def get(self, step: int) -> Inputs | None:
        return self._unjudged.get(step)

    def put(self, step: int, inputs: Inputs) -> None:
        self.drop_judged()
        with self._lock:
            self._unjudged[step] = inputs

    def drop_judged(self) -> None:
        if self._unjudged:
            oldest = self._recorder.oldest_step_of_interest
            with self._lock:
                self._unjudged = {k: v for k, v in self._unjudged.items() if k >= oldest}

    def hold(self, step: int) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # A GPU may have no room for copies.
            if (inputs := self._unjudged.get(step)) and len(self._held) < _MOST_HELD_STEPS:
                inputs.hold()
                self._held[step] = inputs

    def held(self, step: int) -> Inputs | None:
        return self._held.get(step)

    def close_case(self) -> None:
        """After a diagnosis."""
        with self._lock:
            if not self._recorder.excerpt.has_open_case:
                self._held.clear()
