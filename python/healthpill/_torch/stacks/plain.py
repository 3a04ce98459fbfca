"""A torch.optim.Optimizer: of the model's own parameters, or of master copies of them. It may be a
container of others, as torchtitan's is."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from healthpill._source import Owner, owner_of_file
from healthpill._torch import compat
from healthpill._torch.patches import Patches
from healthpill._torch.stacks.skipper import Skipper
from healthpill._torch.stacks.stack import Piece, Stack, Updates, parameters_of

_VALUES_COMPARED = 8


class Plain(Stack):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, [optimizer, *_members_of(optimizer)])
        self._copies: dict[Any, list[Piece]] = {}  # By the optimizer's tensor.

    def attach(self, updates: Updates, patches: Patches) -> None:
        skipper = Skipper(self.owner, lambda: updates.after_update(self, was_skipped=True))

        def vet(loss: Any = None) -> Any:
            if not updates.vet_gradients(self):
                skipper.skip(loss)
            return loss

        def vetting(closure: Any) -> Any:
            return (lambda: vet(closure())) if callable(closure) else closure

        def before(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            updates.before_update(self, has_closure)
            if updates.vets and has_closure:
                keywords = {key: vetting(value) for key, value in kwargs.items()}
                return (args[0], *map(vetting, args[1:])), keywords
            if updates.vets:
                vet()
            return None

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            updates.after_update(self, was_skipped=skipper.give_gradients_back())

        patches.handle(self.owner.register_step_pre_hook(torch.compiler.disable(before)))
        patches.handle(self.owner.register_step_post_hook(torch.compiler.disable(after)))
        if updates.skips:
            skipper.wrap_step(patches)

    def pieces(self) -> Iterable[Piece]:
        for tensor in parameters_of(self.owner):
            yield from self._copies.get(tensor) or [Piece(tensor, tensor)]

    def is_in_python(self) -> bool:
        code = getattr(inspect.unwrap(type(self.owner).step), "__code__", None)
        return code is not None and owner_of_file(code.co_filename) != Owner.FRAMEWORK

    def layout(self) -> object:
        return list(map(id, parameters_of(self.owner)))

    def gradient_of(self, piece: Piece) -> Any:
        return piece.within(piece.master.grad)

    def gradient_scale(self) -> Any:
        """A fused optimizer unscales them itself, and only in a step that is not skipped."""
        return getattr(self.owner, "grad_scale", None)

    def overflow(self) -> Any:
        return getattr(self.owner, "found_inf", None)

    def find_originals(self, parameters: list[Any]) -> bool:
        """Whether its tensors are copies of some of these, which it stands for from then on. Only
        their values tell, so this waits for the GPU."""
        with compat.without_modes():
            unmatched = {each: _start_of(each, 0) for each in parameters if _may_be_copied(each)}
            for master in filter(_may_be_copied, parameters_of(self.owner)):
                if pieces := _match(master, unmatched):
                    self._copies[master] = pieces
                elif not self._copies:
                    break
        return bool(self._copies)


def is_only_making_state(optimizer: Any) -> bool:
    """DeepSpeed and torch.distributed.checkpoint have a new optimizer make its state by a step with
    zero gradients. That is no update. It waits for the GPU."""
    with compat.without_modes():
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        dense = (compat.inner_of(each) for each in gradients)
        return bool(gradients) and not any(each.is_sparse or each.any() for each in dense)


def _members_of(optimizer: Any) -> Iterator[Any]:
    for value in vars(optimizer).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.optim.Optimizer) and each is not optimizer:
                yield each


def _may_be_copied(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_plain and tensor.is_floating_point() and tensor.numel() > 0


def _start_of(tensor: Any, offset: int) -> Any:
    return tensor.detach().reshape(-1)[offset : offset + _VALUES_COMPARED].cpu()


def _match(master: Any, unmatched: dict[Any, Any]) -> list[Piece]:
    """The parameters that the master has one after another. They are taken from `unmatched`, which
    has each one's first values. Of equal ones, as a norm's weights are at first, the first is."""
    pieces: list[Piece] = []
    offset = 0
    while offset < master.numel():
        values = _start_of(master, offset)
        alike = (
            each
            for each, its in unmatched.items()
            if (each.shape == master.shape or master.dim() == 1)
            and offset + each.numel() <= master.numel()
            and torch.equal(values[: len(its)].to(its.dtype), its)
        )
        if (
            original := max(alike, key=lambda each: each.shape == master.shape, default=None)
        ) is None:
            return []
        span = None if original.shape == master.shape else slice(offset, offset + original.numel())
        pieces.append(Piece(original, master, span))
        offset += original.numel()
        del unmatched[original]
    return pieces
