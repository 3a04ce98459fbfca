"""Judges how much a step matters, from its pills and those before it."""

import enum
from dataclasses import dataclass

from healthpill import _native
from healthpill._records import Outcome, Part, Role

# As the server judges a spike.
_SPIKE_FACTOR = 100
_SMALLEST_SPIKE = 1
_STEPS_BEFORE_A_SPIKE = 3
# Whatever came before: the square of such a gradient is close to overflowing a float32.
_HUGE_GRADIENT = 1e15

_GRADIENTS = (Role.GRADIENT, Role.LOCAL_GRADIENT)
_MOST_TENSORS = 1 << 18


class Urgency(enum.IntEnum):
    HEALTHY = 0
    SUSPECT = 1  # It has a spike or bad gradients, or came just before a step that is not healthy.
    TURNED_BAD = 2  # A tensor has a kind of non-finite value that it never had.


@dataclass(slots=True)
class _History:
    kinds: int = 0
    peak: float = 0
    steps: int = 0  # In which it was not all zero.
    last_step: int | None = None


def is_ready(part: Part) -> bool:
    """Whether `Triage.judge` would not wait for a GPU."""
    if part.overflow is not None and not _native.is_ready(part.overflow):
        return False
    return all(
        isinstance(reading, str) or reading.pill is None or _native.is_ready(reading.pill)
        for _, _, reading, _, _ in reversed(part.records)
    )


class Triage:
    def __init__(self) -> None:
        self._histories: dict[tuple[str, Role], _History] = {}

    def judge(self, part: Part) -> Urgency:
        """Also settles the part: afterwards, reading its pills cannot fail."""
        if len(self._histories) > _MOST_TENSORS:
            self._histories.clear()
        urgency = Urgency.HEALTHY
        for index, record in enumerate(part.records):
            name, role, reading, _, scale = record
            if isinstance(reading, str) or reading.pill is None:
                continue
            try:
                kinds, magnitude = _native.symptoms(reading.pill)
                if scale is not None:
                    magnitude /= scale.max or 1
            except RuntimeError as error:
                part.records[index] = record._replace(reading=str(error))
                continue
            if (history := self._histories.get((name, role))) is None:
                history = self._histories[name, role] = _History()
            if kinds or magnitude > history.peak or history.steps < _STEPS_BEFORE_A_SPIKE:
                urgency = max(urgency, _update(history, part.step, role, kinds, magnitude))
        if _was_skipped(part):
            part.outcome = Outcome.SKIPPED
            urgency = max(urgency, Urgency.SUSPECT)
        return urgency


def _was_skipped(part: Part) -> bool:
    try:
        return part.outcome == Outcome.SKIPPED or bool(part.overflow and not part.overflow.zero)
    except RuntimeError:  # The GPU has failed, as the part's records say.
        return False


def _update(history: _History, step: int, role: Role, kinds: int, magnitude: float) -> Urgency:
    is_gradient = role in _GRADIENTS
    has_past = history.steps >= _STEPS_BEFORE_A_SPIKE
    spiked = magnitude >= max(_SPIKE_FACTOR * history.peak, _SMALLEST_SPIKE) and (
        has_past or (is_gradient and magnitude >= _HUGE_GRADIENT)
    )
    turned_bad = kinds & ~history.kinds
    history.kinds |= kinds
    history.peak = max(history.peak, magnitude)
    if magnitude > 0 and step != history.last_step:
        history.steps += 1
        history.last_step = step
    if turned_bad:
        return Urgency.TURNED_BAD
    return Urgency.SUSPECT if spiked or (kinds and is_gradient) else Urgency.HEALTHY
