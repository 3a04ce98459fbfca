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

def reduce(array: object, dtype: str, stream: int, /) -> Pill:
    """The pill of a DLPack capsule or a NumPy array.

    `dtype`, unless it is empty, replaces the array's. On a GPU the work is only queued, on
    `stream`, and a BufferError asks for a compact copy.
    """

def zeros(values: int, /) -> Pill: ...
def merge(a: Pill, b: Pill, /) -> Pill:
    """Of two disjoint parts of a tensor. It waits for neither."""

def is_ready(pill: Pill, /) -> bool:
    """Whether reading it would not wait."""

def fields(pill: Pill, /) -> tuple[int, int, int, int, int, int, int, float, float, float, float]:
    """In the order above."""

def symptoms(pill: Pill, /) -> tuple[int, float]:
    """A bit for each kind of non-finite value that it has, and its largest absolute finite one."""
