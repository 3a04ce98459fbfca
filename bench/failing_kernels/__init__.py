"""Small training programs that go bad in a kernel, a compiler, a number format or an update.

Each program takes a `Train` and a batch size of 16. It is finite in steps 0 to 69 and spoils a
gradient or a weight in step 70. A comment that names the program marks the line at fault, and each
module's `CAUSES` says what happens when the failing op is run again. NumPy stands for fused
kernels. The reports cited gave the idea; the programs imitate them and are not their reproducers.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn


class Train(Protocol):
    def __call__(
        self,
        model: nn.Module,
        loss_of: Callable[[bool], Tensor],
        optimizer: torch.optim.Optimizer | None = None,
        before_update: Callable[[], None] | None = None,
    ) -> None: ...
