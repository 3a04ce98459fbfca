"""Lets all ranks decide together whether an update is applied, so that no shard is updated alone.

Its process group is made from the job's store, and torch.distributed does not know of it.
"""

import datetime
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from healthpill._job import torch_distributed

_HANDSHAKE_SECONDS = 10
_TIMEOUT = datetime.timedelta(seconds=120)
_ALL, _ALONE = b"all", b"alone"

_numbers = itertools.count()  # Each rank's nth handshake goes with the others' nth.


class Agreement:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._group: Any = None
        self._has_shaken_hands = False

    def first_bad_rank(self, is_bad: bool) -> int | None:
        """The lowest rank whose gradients are bad. A rank that decides alone counts as 0."""
        try:
            if not self._has_shaken_hands:
                self._has_shaken_hands = True
                self._group = self._shake_hands()
            if group := self._group:
                lowest = torch.tensor([group.rank() if is_bad else group.size()], device="cpu")
                group.allreduce([lowest], _options_for_minimum()).wait()
                return int(lowest) if lowest < group.size() else None
        except Exception as error:
            self._group = None
            self._go_alone(f"the other ranks did not answer ({str(error).strip()[-200:]})")
        return 0 if is_bad else None

    def _shake_hands(self) -> Any:
        """Whoever is first to see all ranks, or to lose patience, decides for all."""
        distributed = torch_distributed()
        if not distributed or (ranks := distributed.get_world_size()) == 1:
            return None
        store = distributed.PrefixStore(
            f"healthpill/agreement/{next(_numbers)}",
            distributed.distributed_c10d._get_default_store(),
        )
        deadline = time.monotonic() + _HANDSHAKE_SECONDS
        present = store.add("present", 1)
        while present < ranks and time.monotonic() < deadline and not store.check(["verdict"]):
            time.sleep(0.02)
            present = store.add("present", 0)
        if store.compare_set("verdict", "", _ALL if present == ranks else _ALONE) == _ALL:
            return distributed.ProcessGroupGloo(store, distributed.get_rank(), ranks, _TIMEOUT)
        self._go_alone(f"not all {ranks} ranks are watched with on_failure='raise' or 'skip'")
        return None

    def _go_alone(self, reason: str) -> None:
        self._warn(
            f"{reason}, so this rank decides alone whether to apply an update. With sharded "
            "gradients, other ranks may then apply theirs"
        )


def _options_for_minimum() -> Any:
    options = torch.distributed.AllreduceOptions()
    options.reduceOp = torch.distributed.ReduceOp.MIN
    return options
