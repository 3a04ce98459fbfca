"""The client for JAX, NumPy and anything else."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any

from healthpill import _settings
from healthpill._native import Role
from healthpill._recorder import Recorder
from healthpill._trees import leaves

# In the order in which a training step computes them.
_PHASES = {
    Role.ACTIVATION: 0,
    Role.OTHER: 0,
    Role.LOCAL_GRADIENT: 1,
    Role.GRADIENT: 2,
    Role.OPTIMIZER: 3,
    Role.WEIGHT: 4,
}
_ROLE_OF_KEY = {
    Role.LOCAL_GRADIENT: re.compile(r"local_grad(ient)?s?", re.IGNORECASE),
    Role.GRADIENT: re.compile(r"grad(ient)?s?", re.IGNORECASE),
    Role.OPTIMIZER: re.compile(r"opt(imizer)?(_state)?", re.IGNORECASE),
    Role.WEIGHT: re.compile(r"param(eter)?s?|weights?", re.IGNORECASE),
}


class Client:
    """Sends the pills of whatever it is given to a server, or into a file. Thread-safe.

    Args:
        address: The server's, by default $HEALTHPILL_ADDRESS or else localhost:6064.
            With grpcs:// in front, it has TLS.
        run: The run's name, by default $HEALTHPILL_RUN or else one that the job's ranks share.
        rank: By default from torch.distributed, torchrun, SLURM or MPI, or else 0.
        every: Only each Nth step is watched.
        send_every: Of the healthy steps that are watched, only each Nth is sent.
        include: Only names in which this regular expression is found are watched.
        logdir: A folder to write to in place of a server, by default $HEALTHPILL_LOGDIR.
    """

    def __init__(
        self,
        address: str | None = None,
        run: str | None = None,
        *,
        rank: int | None = None,
        every: int = 1,
        send_every: int = 1,
        include: str | re.Pattern[str] | None = None,
        logdir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._settings = _settings.resolve(
            address,
            run,
            rank=rank,
            every=every,
            send_every=send_every,
            include=include,
            logdir=logdir,
            on_failure="report",
            detail="full",
        )
        self._recorder = Recorder(self._settings)
        self._lock = threading.Lock()  # Keeps one call's tensors in one step.
        self._wait_for_taps: Callable[[], None] = lambda: None  # JAX runs them some time later.

    @property
    def dropped(self) -> int:
        """How many records were lost because the server or the disk could not take them."""
        return self._recorder.dropped

    def log(self, step: int, tensors: Mapping[str, Any], role: str | None = None) -> None:
        """Adds tensors to a step, which ends when another is logged.

        A value is an array, a number or a pytree, whose leaves get names like "grads/dense/kernel".
        Without `role`, the keys "grads", "local_grads", "params" and "opt_state" and their like
        give theirs, and any other is an activation.
        """
        found = named_leaves(tensors, role)
        self._wait_for_taps()
        self._add(step, found)

    def flush(self) -> bool:
        """Waits up to five seconds until what is due is stored, and says whether it was."""
        self._wait_for_taps()
        return self._recorder.flush()

    def close(self) -> None:
        """Flushes, and disconnects. The end of the block or of the process does this too."""
        self._wait_for_taps()
        self._recorder.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._wait_for_taps()
        self._recorder.close(failed=error is not None)

    def _add(self, step: int, found: Iterable[tuple[str, Role, Any]]) -> None:
        if self._recorder.is_disowned:  # Another thread may have held the lock at the fork.
            return
        with self._lock, self._recorder.gathering():
            self._recorder.begin_step(step)
            for name, role, tensor in found:
                self._recorder.record(name, role, tensor)


def named_leaves(tensors: Mapping[str, Any], role: str | None) -> list[tuple[str, Role, Any]]:
    """In the order in which training computes them, where their roles tell."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors need names, as in {{'loss': loss}}; got {type(tensors).__name__}")
    found: list[tuple[str, Role, Any]] = []
    for key, tree in tensors.items():
        its_role = _role_of_key(str(key)) if role is None else parse_role(role)
        found += (("/".join(path), its_role, leaf) for path, leaf in leaves(tree, (str(key),)))
    return sorted(found, key=lambda entry: _PHASES[entry[1]])


def parse_role(name: str) -> Role:
    try:
        return Role[name.strip().upper()]
    except KeyError:
        known = ", ".join(role.name.lower() for role in Role)
        raise ValueError(f"the role {name!r} is none of {known}") from None


def _role_of_key(key: str) -> Role:
    head = key.partition("/")[0]
    roles = (role for role, pattern in _ROLE_OF_KEY.items() if pattern.fullmatch(head))
    return next(roles, Role.ACTIVATION)
