"""The hooks on the optimizers that train a model."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from healthpill._torch.discovery import Discovery, parameter_ids


class Updates(Protocol):
    """Is told when an optimizer steps."""

    def guarded(self, hook: Callable[..., None]) -> Callable[..., None]: ...

    def on_new_optimizer(self, optimizer: Any, was_found: bool) -> None: ...

    def before_update(self, optimizer: Any, has_closure: bool) -> None: ...

    def vet_gradients(self, optimizer: Any) -> None:
        """May raise TrainingFailure."""

    def after_update(self, optimizer: Any) -> None:
        """May raise TrainingFailure."""

    def is_updating(self) -> bool: ...


class Optimizers:
    """Those that were given, or with a Discovery, each from the time that it first steps."""

    def __init__(self, updates: Updates, discovery: Discovery | None, vets: bool) -> None:
        self.all: list[Any] = []
        self._updates = updates
        self._discovery = discovery
        self._vets = vets
        self._handles: dict[int, list[Any]] = {}  # By the optimizer's id.
        self._leader: Any = None
        self._replaced: list[Any] = []  # Dropped when this step ends, unless they step in it.
        if discovery is not None:
            # These hooks are the whole process's, so they must not keep the model alive.
            before = functools.partial(_on_any_step, weakref.ref(self), False)
            after = functools.partial(_on_any_step, weakref.ref(self), True)
            self._handles[0] = [
                register_optimizer_step_pre_hook(before),
                register_optimizer_step_post_hook(after),
            ]

    def detach(self) -> None:
        for key in list(self._handles):
            self._unhook(key)

    def add(self, optimizer: Any, was_found: bool = False) -> None:
        self.all.append(optimizer)
        self._handles[id(optimizer)] = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]
        self._updates.on_new_optimizer(optimizer, was_found)

    def steps_ended_by(self, optimizer: Any, has_stepped_before: bool) -> int:
        """Those that were found are taken to step in turn, and the last ends the step. Once one
        steps twice within a step, as a critic may, steps are counted by that one alone."""
        if self._discovery is not None and has_stepped_before:
            self._leader = optimizer
            return 2
        if self._leader is not None:
            return int(optimizer is self._leader)
        return int(optimizer is self.all[-1] and not (self._discovery and self._discovery.awaited))

    def drop_replaced(self, stepped: set[int]) -> None:
        """Lets go of those whose parameters a new optimizer has taken over."""
        for optimizer in self._replaced:
            if id(optimizer) not in stepped and id(optimizer) in self._handles:
                self.all.remove(optimizer)
                self._unhook(id(optimizer))
        self._replaced = []

    def _unhook(self, key: int) -> None:
        for handle in self._handles.pop(key):
            handle.remove()

    def _adopt(self, optimizer: Any) -> None:
        assert self._discovery is not None
        if self._discovery.trains_the_model(optimizer):
            ids = parameter_ids([optimizer])
            self._replaced += (each for each in self.all if ids & parameter_ids([each]))
            if self._leader in self._replaced:
                self._leader = optimizer
            self.add(optimizer, was_found=True)
            self._discovery.awaited -= ids

    def _notice(self, optimizer: Any, is_done: bool) -> None:
        # One optimizer may run another inside its own step.
        if id(optimizer) in self._handles or self._updates.is_updating():
            return
        self._updates.guarded(self._adopt)(optimizer)
        # Watching may have begun within the closure of this very step.
        if is_done and id(optimizer) in self._handles:
            self._updates.before_update(optimizer, has_closure=True)
            self._updates.after_update(optimizer)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._updates.before_update(optimizer, has_closure)
        if not self._vets:
            return None
        if not has_closure:
            self._updates.vet_gradients(optimizer)
            return None

        def vetting(closure: Any) -> Any:
            def run_and_vet() -> Any:
                loss = closure()
                self._updates.vet_gradients(optimizer)
                return loss

            return run_and_vet if callable(closure) else closure

        keywords = {key: vetting(value) for key, value in kwargs.items()}
        return (args[0], *map(vetting, args[1:])), keywords

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._updates.after_update(optimizer)


@torch.compiler.disable
def _on_any_step(
    owner: "weakref.ref[Optimizers]", is_done: bool, optimizer: Any, args: Any, kwargs: Any
) -> None:
    if (optimizers := owner()) is not None:
        optimizers._notice(optimizer, is_done)
