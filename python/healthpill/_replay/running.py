"""Runs a unit again, as it was saved or with one thing changed."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from healthpill._replay import context, pickling
from healthpill._replay.file import ReplayError, Unit
from healthpill._torch import compat, names

_HALVES = torch.float16, torch.bfloat16


@dataclass(frozen=True)
class Variant:
    is_eager: bool = True
    is_on_cpu: bool = False
    is_float32: bool = False
    draws_anew: bool = False
    attention: list[str] | None = None  # The backends that SDPA may use.
    around: Callable[[], Any] = field(default=contextlib.nullcontext)


AS_SAVED = Variant(is_eager=False)


def can_use(device: str) -> bool:
    kind = torch.device(device).type
    return kind == "cpu" or bool(getattr(torch, kind).is_available())


class Run:
    """A unit with fresh tensors. Making it runs the user's code."""

    def __init__(self, unit: Unit, variant: Variant) -> None:
        self.unit = unit
        self.tensors: dict[int, Any] = {}  # By slot.
        self._variant = variant
        try:
            self.call = pickling.loads(unit.call, self._tensor_at)
        except Exception as error:
            raise ReplayError(
                f"cannot load {unit.name}: {error}. Replay it where the trainer's code can be "
                "imported, or add the code's folder to PYTHONPATH"
            ) from None

    @property
    def context(self) -> context.Context:
        saved, variant = self.unit.context, self._variant
        autocast = saved.autocast
        if "cuda" in autocast and (variant.is_on_cpu or not can_use("cuda")):
            autocast = {"cpu": autocast["cuda"]}
        return saved._replace(
            autocast={} if variant.is_float32 else autocast,
            attention=variant.attention or saved.attention,
        )

    def results(self) -> list[tuple[str, Any]]:
        """Its outputs, or the gradients that it gives, each after its description."""
        with self.settings():
            outputs = self.forward()
            if not self.unit.is_backward:
                return [(f"output {i}", each) for i, each in enumerate(outputs)]
            torch.autograd.backward(*self.roots(outputs))
        return [
            (f"the gradient of a {_describe(each)}", each.grad)
            for each in self.tensors.values()
            if each.grad is not None
        ]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        variant = self._variant
        with contextlib.ExitStack() as stack:
            stack.enter_context(variant.around())
            if variant.is_eager:
                stack.enter_context(compat.without_compiling())
            if variant.is_float32:
                stack.enter_context(_InFloat32())
            yield

    def forward(self) -> list[Any]:
        function, args, kwargs, _ = self.call
        if self._variant.draws_anew:
            torch.manual_seed(1)
        else:
            context.restore_random(self.context)
        with context.restored(self.context):
            return [each for _, each in names.tensors_in(function(*args, **kwargs))]

    def roots(self, outputs: list[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs that were given gradients, and those."""
        given = self.call.gradients or []
        pairs = [(outputs[i], given[k]) for i, k in self.pairing(outputs)]
        return [each for each, _ in pairs], [each.to(output.dtype) for output, each in pairs]

    def pairing(self, outputs: list[Any]) -> list[tuple[int, int]]:
        """The indices of outputs and of their gradients. An op's are in the order of its node."""
        given = self.call.gradients or []
        pairs = [(i, i) for i, each in enumerate(outputs) if each.requires_grad]
        if not self.unit.is_block:
            node = next((each.grad_fn for each in outputs if each.grad_fn), None)
            pairs = [(i, outputs[i].output_nr) for i, _ in pairs if outputs[i].grad_fn is node]
        return [(i, k) for i, k in pairs if k < len(given) and given[k] is not None]

    def _tensor_at(self, index: int, requires_grad: bool, is_parameter: bool) -> Any:
        if index not in self.tensors:
            tensor, device = self.unit.tensors[index], self.unit.devices[index]
            if self._variant.is_on_cpu or not can_use(device):
                device = "cpu"
            is_widened = self._variant.is_float32 and tensor.dtype in _HALVES
            dtype = torch.float32 if is_widened else tensor.dtype
            tensor = tensor.to(torch.device(device).type, dtype, copy=True)
            self.tensors[index] = (
                torch.nn.Parameter(tensor, requires_grad)
                if is_parameter
                else tensor.requires_grad_(requires_grad)
            )
        return self.tensors[index]


class _InFloat32(compat.TorchDispatchMode):
    """Turns each cast to 16 bits into one to float32, the program's own and autocast's."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") in _HALVES:
            kwargs = {**kwargs, "dtype": torch.float32}
        return op(*args, **kwargs)


def _describe(tensor: Any) -> str:
    kind = "weight" if isinstance(tensor, torch.nn.Parameter) else "tensor"
    shape = ",".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{shape}] {kind}"
