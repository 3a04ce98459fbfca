from collections.abc import Callable, Sequence
from typing import Any

class Pill:
    @property
    def count(self) -> int: ...
    @property
    def nan(self) -> int: ...
    @property
    def neg_inf(self) -> int: ...
    @property
    def negative(self) -> int: ...
    @property
    def zero(self) -> int: ...
    @property
    def positive(self) -> int: ...
    @property
    def pos_inf(self) -> int: ...
    @property
    def min(self) -> float: ...
    @property
    def max(self) -> float: ...
    @property
    def mean(self) -> float: ...
    @property
    def variance(self) -> float: ...

def make_pill(*fields: float) -> Pill:
    """From the fields above, less `count`."""

def lazy_pill(is_done: Callable[[], bool], result: Callable[[], Pill], /) -> Pill:
    """One that a framework is computing. `result` may wait. Any thread may call either."""

def merge(a: Pill, b: Pill, /) -> Pill:
    """Of two disjoint parts of a tensor. It waits for neither."""

def is_ready(pill: Pill, /) -> bool:
    """Whether reading it would not wait."""

class Reading:
    """All that is kept of a tensor."""

    pill: Pill | None  # None if it holds no numbers.
    dtype: str
    shape: Sequence[int]
    device: str
    shard: tuple[int, int, Sequence[int]] | None  # Its index, their number, and the whole's shape.
    def __init__(
        self, pill: Pill | None, dtype: str, shape: Sequence[int], device: str, /
    ) -> None: ...
    @property
    def kinds(self) -> int | None:
        """Of non-finite value, as bits: NaN, -Inf, +Inf. None while a device owes the pill."""

    @property
    def rows(self) -> list[int]:
        """The first few indices on the first axis that hold non-finite values. It waits. On the CPU
        only `examine` looks for them, and on a GPU they must follow each other in memory."""

class CaptureError(RuntimeError):
    """The stream is being captured into a CUDA graph."""

def read(array: object, dtype: str, stream_of: Callable[[int], int], /) -> Reading:
    """Of a DLPack capsule or a NumPy array. `dtype`, unless it is empty, replaces the array's.

    On a GPU the work is only queued, on the stream that `stream_of` gives for the device's number.
    A BufferError asks for a compact copy, and a RuntimeError says why our kernel cannot run.
    """

def read_all(arrays: list[Any], stream_of: Callable[[int], int], /) -> list[Reading | None]:
    """The same for many, in a few launches. It gives None for None, and where `read` raises."""

def examine(
    arrays: list[Any], stream_of: Callable[[int], int], gate: Reading | None, usual: int, /
) -> list[Reading | None]:
    """As `read_all`, with rows. If a GPU is reducing `gate`, it reads these only when that has a
    kind that is not `usual`, and otherwise gives pills of no values."""

class Record:
    """One sighting of a tensor, stamped with the time."""

    def __init__(self, name: str, role: int, reading: Reading | str, scale: Pill | None, /) -> None:
        """`reading` is copied, or says why there is none. `scale` is the pill of the loss scale,
        if the tensor has been multiplied by it."""

    @property
    def name(self) -> str: ...
    @property
    def role(self) -> int: ...
    @property
    def known_kinds(self) -> int | None:
        """As a reading's `kinds`, but None if a device is involved, which is not asked."""

def are_ready(records: list[Record], /) -> bool:
    """Whether all their pills have come, or never will."""

class LossTrend:
    """What a whole step says of the loss."""

    @property
    def is_suspect(self) -> bool: ...
    @property
    def rising_since(self) -> int | None: ...
    @property
    def divergence(self) -> dict[str, Any] | None:
        """The fields of collector.proto's Divergence, if one was found or has ended."""

class Triage:
    def judge(self, step: int, records: list[Record], /) -> int:
        """Their `Urgency`. It does not wait: a pill that has not come becomes a failure."""

    def end_step(self, step: int, /) -> LossTrend:
        """Of the records since the last call."""

def encode_step(number: int, first_order: int, outcome: int, records: list[Record], /) -> bytes:
    """A Batch with one Step, of records that have been judged."""

def intercept_sigterm(descriptor: int, /) -> None:
    """SIGTERM then writes a byte to the descriptor, and is held back for up to three seconds."""

def pass_on_sigterm() -> None: ...
def is_holding_sigterm() -> bool: ...
