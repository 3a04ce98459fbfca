"""What a trainer has to tell, as it waits to be sent."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from healthpill._native import Pill


class Role(enum.IntEnum):
    """Numbered as in collector.proto."""

    OTHER = 0
    ACTIVATION = 1
    GRADIENT = 2
    LOCAL_GRADIENT = 3
    WEIGHT = 4
    OPTIMIZER = 5


class Outcome(enum.IntEnum):
    """Numbered as in collector.proto."""

    UNKNOWN = 0
    PENDING = 1
    APPLIED = 2
    SKIPPED = 3


class Shard(NamedTuple):
    place: int
    places: int
    whole_shape: tuple[int, ...]


class Reading(NamedTuple):
    """All that is kept of a tensor."""

    pill: Pill | None  # None if it holds no numbers.
    dtype: str
    shape: tuple[int, ...]
    device: str
    shard: Shard | None = None


class Record(NamedTuple):
    name: str
    role: Role
    reading: Reading | str  # Or why there is none.
    time_ns: int
    scale: Pill | None  # Of the loss scale, if the tensor has been multiplied by it.


@dataclass(slots=True)
class Part:
    """A step's records, or some of them."""

    step: int
    first_order: int
    records: list[Record]
    outcome: Outcome
    overflow: Pill | None = None  # Of a flag. Unless that is zero, the step was skipped after all.


@dataclass(frozen=True, slots=True)
class Node:
    """Where a tensor comes from. collector.proto explains the fields."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    file: str = ""
    line: int = 0
