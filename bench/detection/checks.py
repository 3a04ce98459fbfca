"""Checks that a run did what it was meant to, without asking healthpill."""

from collections.abc import Sequence
from statistics import mean, median

WINDOW_STEPS = 20


def require_below(what: str, value: float, limit: float) -> None:
    if not value < limit:
        raise RuntimeError(f"{what} is {value:.4g}, and should be below {limit:.4g}")


def require_above(what: str, value: float, limit: float) -> None:
    if not value > limit:
        raise RuntimeError(f"{what} is {value:.4g}, and should be above {limit:.4g}")


def level_before(losses: Sequence[float], step: int) -> float:
    return median(losses[max(0, step - WINDOW_STEPS) : max(1, step)])


def final_level(losses: Sequence[float]) -> float:
    return level_before(losses, len(losses))


def doubling_step(losses: Sequence[float], planted_step: int) -> int | None:
    """The first step whose loss is twice its level before the fault."""
    level = level_before(losses, planted_step)
    later = range(planted_step, len(losses))
    return next((step for step in later if losses[step] > 2 * level), None)


def require_divergence(losses: Sequence[float], step: int) -> None:
    limit = 2 * level_before(losses, step)
    require_above("the lowest of the last losses", min(losses[-WINDOW_STEPS:]), limit)


def require_recovered_spike(losses: Sequence[float], step: int) -> None:
    level = level_before(losses, step)
    require_above("the spike", max(losses[step : step + WINDOW_STEPS]), 2 * level)
    require_below("the final loss", final_level(losses), 1.15 * level)


def require_no_progress(losses: Sequence[float]) -> None:
    first, last = mean(losses[: 2 * WINDOW_STEPS]), mean(losses[-2 * WINDOW_STEPS :])
    require_above("the final loss", last, 0.9 * first)
