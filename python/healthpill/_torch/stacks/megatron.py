"""Megatron-Core's optimizers, which keep float32 copies of 16-bit parameters, or of this rank's
share of them. Its DDP keeps the gradients in `main_grad`."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from healthpill._torch.patches import Patches
from healthpill._torch.stacks.stack import Piece, Shard, Stack, Updates, parameters_of, wrap_update


class Megatron(Stack):
    def __init__(self, optimizer: Any) -> None:
        self._members = list(_members_of(optimizer))
        super().__init__(optimizer, [each.optimizer for each in self._members])
        self._ranges: dict[Any, slice] = {}  # This rank's, within a parameter.

    @staticmethod
    def trains(optimizer: Any) -> bool:
        return any(_members_of(optimizer))

    def attach(self, updates: Updates, patches: Patches) -> None:
        skipped = False, None, None  # What `step` returns after an overflow.
        wrap_update(self, "step", lambda result: not result[0], lambda: skipped, updates, patches)
        if schedules := sys.modules.get("megatron.core.pipeline_parallel.schedules"):
            _follow_loss(schedules, updates, patches)

    def pieces(self) -> Iterable[Piece]:
        for member in self._members:
            if hasattr(member, "model_param_group_index_map"):
                yield from self._shares_of(member)
                continue
            halves = (each for group in getattr(member, "float16_groups", ()) for each in group)
            originals = {each.main_param: each for each in halves}
            for master in parameters_of(member.optimizer):
                parameter = originals.get(master, master)
                yield Piece(parameter, master, shard=shard_of(parameter))

    def gradient_of(self, piece: Piece) -> Any:
        """Before it is clipped."""
        gradient = getattr(piece.parameter, "main_grad", piece.parameter.grad)
        span = self._ranges.get(piece.parameter)
        return gradient if span is None else gradient.view(-1)[span]

    def loss_scale(self) -> Any:
        scaler = getattr(self._members[0], "grad_scaler", None)
        return None if scaler is None else scaler.scale

    def _shares_of(self, member: Any) -> Iterator[Piece]:
        """Of a distributed optimizer."""
        ranks = member.data_parallel_group
        for parameter in (each for buffer in member.buffers for each in buffer.params):
            index, count, whole = shard_of(parameter) or (0, 1, parameter.shape)
            shard = index * ranks.size() + ranks.rank(), count * ranks.size(), whole
            if (place := member.model_param_group_index_map.get(parameter)) is None:
                self._ranges[parameter] = slice(0, 0)
                yield Piece(parameter, parameter, slice(0, 0), shard)
                continue
            own = member._get_model_param_range_map(parameter)["param"]
            self._ranges[parameter] = slice(own.start, own.end)
            group, order = place
            yield Piece(
                parameter, member.optimizer.param_groups[group]["params"][order], None, shard
            )


def _follow_loss(schedules: Any, updates: Updates, patches: Patches) -> None:
    """A schedule may free the values of the loss, and call autograd's engine itself."""
    deallocate, backward = schedules.deallocate_output_tensor, schedules.custom_backward
    freed_losses = 0
    listener = weakref.ref(updates)  # The module must not keep the model alive.

    def deallocate_output_tensor(out: Any, deallocate_pipeline_outputs: bool = False) -> None:
        nonlocal freed_losses
        if (
            deallocate_pipeline_outputs
            and torch.is_tensor(out)
            and out.numel() == 1
            and out.requires_grad
        ):
            freed_losses += 1
            if alive := listener():
                alive.log_loss(out)
        deallocate(out, deallocate_pipeline_outputs)

    def custom_backward(output: Any, grad_output: Any) -> Any:
        nonlocal freed_losses
        loss = output if grad_output is None and not freed_losses else None
        if grad_output is None and freed_losses:
            freed_losses -= 1
        if (alive := listener()) is None:
            return backward(output, grad_output)
        return alive.run_backward(lambda _: backward(output, grad_output), (loss,), {})

    patches.replace(schedules, "deallocate_output_tensor", deallocate_output_tensor)
    patches.replace(schedules, "custom_backward", custom_backward)


def _members_of(optimizer: Any) -> Iterator[Any]:
    for each in vars(optimizer).get("chained_optimizers", ()):
        yield from _members_of(each)
    if vars(optimizer).get("optimizer") is not None:
        yield optimizer


def has_main_gradient(parameter: Any) -> bool:
    return hasattr(parameter, "main_grad")


def own_gradient_of(parameter: Any) -> Any:
    """A fused kernel adds to `main_grad` by itself, and leaves uninitialized memory in `grad`."""
    is_fused = getattr(parameter, "grad_added_to_main_grad", False)
    return parameter.main_grad if is_fused else parameter.grad


def shard_of(parameter: Any) -> Shard | None:
    """Under tensor parallelism."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not getattr(parameter, "tensor_model_parallel", False):
        return None
    ranks = state.get_tensor_model_parallel_group(check_initialized=False)
    if ranks is None or ranks.size() == 1:
        return None
    whole = list(parameter.shape)
    whole[parameter.partition_dim] *= ranks.size()
    return ranks.rank(), ranks.size(), whole
