"""DeepSpeed's engine. Its optimizer has flat float32 copies, under ZeRO of this rank's share only,
and is stepped once for each of them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from healthpill._torch.patches import Patches
from healthpill._torch.stacks.stack import Piece, Shard, Stack, Updates, consecutive, wrap_update


class DeepSpeed(Stack):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine, [engine.basic_optimizer])
        self._wrapper = engine.optimizer
        self._is_zero_3 = hasattr(self._wrapper, "fp32_partitioned_groups_flat")
        self._places: dict[Any, tuple[int, int]] = {}  # Under ZeRO-3: a sub-group, and an index.

    @staticmethod
    def trains(engine: Any) -> bool:
        """Not so one for inference, such as a reference model's, or one that is being built."""
        return all(vars(engine).get(name) is not None for name in ("basic_optimizer", "optimizer"))

    def attach(self, updates: Updates, patches: Patches) -> None:
        engine = self.owner
        wrap_update(
            self,
            "_take_model_step",
            lambda _: not engine.was_step_applied(),
            self._drop,
            updates,
            patches,
        )

    def pieces(self) -> Iterable[Piece]:
        wrapper = self._wrapper
        if self._is_zero_3:
            return self._pieces_of_zero_3()
        if hasattr(wrapper, "single_partition_of_fp32_groups"):  # ZeRO 1 and 2.
            return _fragments(wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups)
        if hasattr(wrapper, "fp32_groups_flat_partition"):  # With float32 accumulation.
            return _fragments(wrapper.bf16_groups, wrapper.fp32_groups_flat_partition)
        if hasattr(wrapper, "fp32_groups_flat"):  # 16 bits without ZeRO.
            return (
                Piece(parameter, flat, span)
                for group, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True)
                for parameter, span in zip(
                    group, consecutive(p.numel() for p in group), strict=True
                )
            )
        own = [group["params"] for group in self._groups()]
        groups = zip(getattr(wrapper, "fp16_groups", own), own, strict=True)
        return (Piece(*pair) for group in groups for pair in zip(*group, strict=True))

    def gradient_of(self, piece: Piece) -> Any:
        """Before it is clipped."""
        parameter = piece.parameter
        if piece.shard is None:
            return parameter.grad
        if not parameter.requires_grad or piece.span is None:
            return None
        if self.owner.zero_use_cpu_optimizer():
            return None  # It may still be on its way to the host, or be on a disk.
        if piece.span.start == piece.span.stop:
            return piece.within(piece.master)
        if self._is_zero_3:
            group, index = self._places[parameter]
            return self._wrapper.averaged_gradients[group][index][
                : piece.span.stop - piece.span.start
            ]
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)

    def loss_scale(self) -> Any:
        if not self.owner.fp16_enabled():
            return None
        return getattr(self._wrapper, "loss_scale_config", self._wrapper).cur_scale

    def steps_taken(self) -> int:
        return int(self.owner.global_steps)

    def _drop(self) -> None:
        """Does what the engine and its optimizer do after an overflow."""
        engine, wrapper = self.owner, self._wrapper
        if self._is_zero_3:
            wrapper._pre_step()
            wrapper._partition_all_parameters()
            wrapper._overflow_clean_up(wrapper.loss_scale)
        elif hasattr(wrapper, "averaged_gradients"):  # ZeRO 1 and 2.
            wrapper.micro_step_id = -1
            wrapper.zero_grad(set_to_none=True)
            if wrapper.cpu_offload:
                wrapper.reset_cpu_buffers()
            for table in (wrapper.averaged_gradients, getattr(wrapper, "all_grad_tensors", {})):
                table.update(dict.fromkeys(table))
        else:
            wrapper.zero_grad()
            engine.zero_grad()
        engine._step_applied, engine.losses = False, None
        engine.skipped_steps += 1
        engine.global_steps += 1
        engine.global_samples += engine.train_batch_size()

    def _pieces_of_zero_3(self) -> Iterator[Piece]:
        wrapper = self._wrapper
        for number, group in enumerate(wrapper.fp16_groups):
            flat = wrapper.fp32_partitioned_groups_flat[number]
            spans = consecutive(parameter.partition_numel() for parameter in group)
            for index, (parameter, span) in enumerate(zip(group, spans, strict=True)):
                self._places[parameter] = number, index
                # The master may be on a disk. Then the 16-bit shard stands for it.
                yield _share(parameter, *((flat, span.start) if flat.numel() else ()))
        frozen = (each for each in self.owner.module.parameters() if each not in self._places)
        yield from (_share(each) for each in frozen if hasattr(each, "ds_tensor"))


def _share(parameter: Any, master: Any = None, start: int = 0) -> Piece:
    """Under ZeRO-3, each rank has an equal share of each parameter, and the last are padded."""
    shard = _shard_in(parameter.ds_process_group, parameter.ds_shape)
    size = parameter.partition_numel()
    size = max(0, min(size, parameter.ds_numel - shard[0] * size))
    master = parameter.ds_tensor if master is None else master
    return Piece(parameter, master, slice(start, start + size), shard)


def _fragments(groups: list[list[Any]], partitions: list[Any]) -> Iterator[Piece]:
    """A rank's partition has some parameters whole, two in part, and the rest not at all."""
    for group, partition in zip(groups, partitions, strict=True):
        for parameter in group:
            span = slice(0, 0)
            if parameter._hp_mapping is not None:
                address = parameter._hp_mapping.hp_fragment_address
                span = slice(address.start, address.start + address.numel)
            yield Piece(parameter, partition, span, _shard_in(parameter._dp_group, parameter.shape))


def _shard_in(group: Any, shape: Any) -> Shard:
    return torch.distributed.get_rank(group), torch.distributed.get_world_size(group), shape
