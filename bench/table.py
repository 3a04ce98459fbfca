"""Figures beside their baselines, and the targets that they are held to."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal


@dataclass(frozen=True)
class Target:
    on: Literal["ratio", "value", "excess"]
    bound: Literal[">=", "<="]
    limit: float


def in_turns(turns: int, *rivals: Callable[[], float]) -> list[float]:
    results = [[rival() for rival in rivals] for _ in range(turns)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def ratio_of_at_least(limit: float) -> Target:
    return Target("ratio", ">=", limit)


def ratio_of_at_most(limit: float) -> Target:
    return Target("ratio", "<=", limit)


def at_most(limit: float) -> Target:
    return Target("value", "<=", limit)


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    value: float
    baseline: str
    baseline_value: float
    target: Target | None = None

    @property
    def ratio(self) -> float:
        return self.value / self.baseline_value

    @property
    def excess(self) -> float:
        return self.value - self.baseline_value

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        figure: float = getattr(self, self.target.on)
        limit = self.target.limit
        return figure >= limit if self.target.bound == ">=" else figure <= limit

    def to_json(self) -> dict[str, object]:
        return asdict(self) | {"ratio": self.ratio, "met": self.met}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Row":
        own = {field.name: row[field.name] for field in fields(cls)}
        own["target"] = row["target"] and Target(**row["target"])
        return cls(**own)

    def cells(self) -> list[str]:
        target = ""
        if self.target:
            unit = {"ratio": "x", "value": f" {self.unit}", "excess": f" {self.unit} more"}
            target = f"{self.target.bound} {self.target.limit:g}{unit[self.target.on]}"
            target += "" if self.met else ": MISSED"
        return [
            self.work,
            f"{_figure(self.value)} {self.unit}",
            f"{self.baseline}: {_figure(self.baseline_value)}",
            f"{_figure(self.ratio)}x",
            target,
        ]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(rows: Iterable[Row]) -> str:
    lines = [["Work", "healthpill", "Baseline", "Ratio", "Target"], *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
