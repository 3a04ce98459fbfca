"""What a trainer has to tell, as it waits to be sent."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from healthpill._native import Pill, Reading, Record

NAN, NEG_INF, POS_INF = 1, 2, 4  # The bits of `Reading.kinds`.
MOST_TENSORS_IN_A_PROBE = 64
PROBED_LOSSES = 16  # The first calls of loss functions. Later ones would show the same.

Line = tuple[str, int]  # A file, and a line in it.
NO_LINE: Line = ("", 0)


def learning_rate_name(number: int) -> str:
    """`number` counts the model's optimizers."""
    return f"learning_rate/{number}" if number else "learning_rate"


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
    HALTED = 4


class Urgency(enum.IntEnum):
    """Numbered as in the extension's triage.h."""

    HEALTHY = 0
    SUSPECT = 1  # It has a spike, a high loss or bad gradients, or came just before such a step.
    TURNED_BAD = 2  # A tensor has a kind of non-finite value that it never had.


class OperandKind(enum.IntEnum):
    """Numbered as in collector.proto."""

    COMPUTED = 0
    CONSTANT = 1
    DATA = 2
    BUFFER = 3
    LABELS = 4
    IGNORED_LABEL = 5


class ProbeKind(enum.IntEnum):
    """Numbered as in collector.proto."""

    LOSS = 1
    LEFTOVER_GRADIENT = 2
    LOADED_MOMENTS = 3
    INITIAL_WEIGHTS = 4


class Probe(NamedTuple):
    """Tensors for the rules, which get no records. collector.proto explains the fields."""

    step: int
    kind: ProbeKind
    tensors: Sequence[tuple[str, Reading]]
    loss_function: str
    activation: str


class Operand(NamedTuple):
    name: str
    reading: Reading | None
    kind: OperandKind = OperandKind.COMPUTED


class Cause(NamedTuple):
    """The op in which a non-finite value began. collector.proto explains the fields."""

    op: str
    output: Reading | None
    operands: Sequence[Operand] = ()
    frames: Sequence[tuple[str, int]] = ()  # A file, and a line in it.
    rows: Sequence[int] = ()
    is_backward: bool = False
    hidden_by: str = ""


class Inquiry(Protocol):
    """The search for a cause, among pills that a GPU may still owe."""

    def is_ready(self) -> bool: ...

    def conclude(self) -> Cause | None:
        """Called once it is ready, in the order in which the inquiries began."""


class Known(NamedTuple):
    """An inquiry whose answer needs no search."""

    cause: Cause

    def is_ready(self) -> bool:
        return True

    def conclude(self) -> Cause:
        return self.cause


@dataclass(slots=True)
class Question:
    """What spoiled the tensor that has this order?"""

    order: int
    tensor: str | None  # Empty for a gradient. None if the answer only serves later inquiries.
    inquiry: Inquiry


class Inputs(Protocol):
    """What a model was given in one step."""

    def hold(self) -> None:
        """Keeps them as they are now, since the step has turned bad."""

    def save(self, path: Path) -> None: ...

    def __bool__(self) -> bool: ...


@dataclass(slots=True)
class Part:
    """A step's records, or some of them."""

    step: int
    first_order: int
    records: list[Record]
    outcome: Outcome
    overflow: Pill | None = None  # Of a flag. Unless that is zero, the step was skipped after all.
    questions: list[Question] = field(default_factory=list)
    causes: list[tuple[int, str, Cause]] = field(default_factory=list)  # With order and tensor.
    inputs: Inputs | None = None  # Until its pills are known.
    probes: list[Probe] = field(default_factory=list)
    # These are set in a step's last part, once its pills are known. They are as in a LossTrend.
    rising_since: int | None = None
    divergence: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Node:
    """Where a tensor comes from. collector.proto explains the fields."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    file: str = ""
    line: int = 0
    is_trained: bool = False
