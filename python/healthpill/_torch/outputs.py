"""Watches the model's inputs, and its modules' outputs and their gradients."""

import contextlib
import weakref
from typing import Any, NamedTuple

import torch

from healthpill._records import Reading, Role
from healthpill._torch import compiled, source
from healthpill._torch.attachments import Attachments
from healthpill._torch.journal import Journal
from healthpill._torch.names import Place, tensors_in
from healthpill._torch.outline import Outline


class _Sighting(NamedTuple):
    """A container often returns its last child's very tensor, which need not be read twice."""

    tensor: "weakref.ref[Any]"
    version: int
    reading: Reading | str
    names: list[str]  # Its gradient goes by all of them, the outermost module's first.


class Outputs:
    def __init__(
        self, places: list[Place], journal: Journal, outline: Outline, attachments: Attachments
    ) -> None:
        self.journal = journal
        self.outline = outline
        self.in_training_pass = False  # Whether gradients were enabled when the model was called.
        self.saw_inner_module = False
        self.caller = source.calling_line()
        self._last: _Sighting | None = None

        recorder = journal.recorder
        names = {place.name for place in places}
        for place in places:
            module = place.module
            name = place.name or _unused(type(module).__name__.removeprefix("FSDP"), names)
            if isinstance(module, torch.jit.ScriptModule):
                recorder.warn_once("script", f"TorchScript hides the outputs of {name!r}")
                continue
            is_entry = _is_entry(place)
            if is_entry:
                input_name = f"{name}:input" if place.name else _unused("input", names)
                inputs = _Tap(self, input_name, "Input", None)
                attachments.attribute(module, "_healthpill_inputs", inputs)
                attachments.hook(
                    module, module.register_forward_pre_hook(_before, with_kwargs=True)
                )
            if recorder.wants(name) or is_entry:
                op = type(module).__name__.removeprefix("FSDP")
                attachments.attribute(module, "_healthpill", _Tap(self, name, op, place))
                attachments.hook(module, module.register_forward_hook(_after))

    def end_step(self) -> None:
        self._last = None
        self.in_training_pass = False

    def see(self, name: str, tensor: Any) -> None:
        """Records a tensor, and its gradient when that comes."""
        last = self._last
        version = 0 if tensor.is_inference() else tensor._version
        if last is not None and last.tensor() is tensor and last.version == version:
            last.names.insert(0, name)
        else:
            # Checkpointing runs a forward pass again, of which only the gradients are new.
            reading = "" if _in_backward() else self.journal.recorder.read(name, tensor)
            last = self._last = _Sighting(weakref.ref(tensor), version, reading, [name])
            if tensor.grad_fn is not None:
                self._await_gradient(tensor, last.names)
        if not _in_backward():
            self.journal.activation(name, last.reading)

    def _await_gradient(self, tensor: Any, names: list[str]) -> None:
        recorder = self.journal.recorder
        shape = None
        has_come = False

        @compiled.only_inlined
        def on_gradient(gradient: Any) -> None:
            nonlocal has_come
            has_come = True
            if gradient is None or not recorder.watching:
                return
            reading = recorder.read(names[0], gradient)
            if shape is not None and not isinstance(reading, str):
                reading = reading._replace(shape=shape)
            for name in names:
                self.journal.gradient(name, Role.GRADIENT, reading)

        @compiled.only_inlined
        def on_base_gradient(gradient: Any) -> None:
            nonlocal has_come
            if not has_come:
                on_gradient(gradient)
            has_come = False

        tensor.register_hook(on_gradient)
        # After an in-place op on a view, only a hook on its base fires.
        base = tensor._base
        if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
            shape = (
                None if tensor.is_nested or hasattr(tensor, "placements") else tuple(tensor.shape)
            )
            base.register_hook(on_base_gradient)


class _Tap:
    """What the hooks need of one module. It is kept on the module, so that all modules can share
    the same hooks, and so the same compiled code."""

    def __init__(self, outputs: Outputs, name: str, op: str, place: Place | None) -> None:
        self.outputs = outputs
        self.is_entry = place is not None and _is_entry(place)
        self.handle = compiled.enrol(self)
        self._recorder = outputs.journal.recorder
        self._name = name
        self._op = op
        self._place = place

    def __deepcopy__(self, memo: object) -> None:
        """A module with a __deepcopy__ of its own copies our hooks, which then do nothing."""

    def observe(self, value: Any, arguments: Any) -> None:
        outputs = self.outputs
        if not (outputs.in_training_pass or torch.is_grad_enabled()) or torch.jit.is_tracing():
            return
        try:
            for suffix, tensor in tensors_in(value):
                if name := self._known_name(suffix):
                    if outputs.outline.tracing:
                        outputs.outline.trace(name, tensor, (t for _, t in tensors_in(arguments)))
                    outputs.see(name, tensor)
        except Exception as error:
            self._recorder.warn_once("hook", f"cannot watch {self._name!r}: {error!r}")

    def receive(self, suffix: str, tensor: Any, is_gradient: bool) -> None:
        """From compiled code."""
        if not self._recorder.watching or not (name := self._known_name(suffix)):
            return
        journal = self.outputs.journal
        if is_gradient:
            journal.gradient(name, Role.GRADIENT, self._recorder.read(name, tensor))
        elif not _in_backward():
            journal.activation(name, self._recorder.read(name, tensor))

    def _known_name(self, suffix: str) -> str | None:
        name = self._name + suffix
        self.outputs.saw_inner_module |= self._place is not None and self._place.parent is not None
        if not self.outputs.outline.knows(name):
            if not self._recorder.wants(name):
                return None
            line = None
            if self._place is not None:
                with contextlib.suppress(ValueError):  # Its decorators go round in a circle.
                    line = source.line_of(self._place)
            self.outputs.outline.add(name, self._op, line or self.outputs.caller)
        return name


@compiled.only_inlined
def _before(module: Any, args: Any, kwargs: Any) -> None:
    tap = module._healthpill_inputs
    if tap is None:
        return
    inputs = {**dict(enumerate(args)), **kwargs}
    if torch.compiler.is_compiling():
        _tap_compiled(tap, inputs, with_gradients=False)
    elif tap.outputs.journal.recorder.watching:
        tap.outputs.in_training_pass = torch.is_grad_enabled()
        if tap.outputs.outline.tracing:
            tap.outputs.caller = source.calling_line()
        tap.observe(inputs, ())


@compiled.only_inlined
def _after(module: Any, args: Any, output: Any) -> None:
    tap = module._healthpill
    if tap is None:
        return
    if torch.compiler.is_compiling():
        _tap_compiled(tap, output, with_gradients=True)
    elif tap.outputs.journal.recorder.watching:
        tap.observe(output, args)
        if tap.is_entry:
            tap.outputs.in_training_pass = False


def _tap_compiled(tap: _Tap, value: Any, with_gradients: bool) -> None:
    if not torch.is_grad_enabled() or torch.compiler.is_exporting():
        return
    for suffix, tensor in tensors_in(value):
        compiled.tap(tensor, tap.handle, suffix)
        if with_gradients and tensor.requires_grad:
            compiled.tap_gradient(tensor, tap.handle, suffix)


def _is_entry(place: Place) -> bool:
    """Whether the trainer calls it: the model, or one of a collection of models, as in a GAN."""
    if place.parent is None:
        return True
    is_collection = isinstance(place.parent.module, torch.nn.ModuleDict | torch.nn.ModuleList)
    # A collection that has a `forward` is one model.
    has_forward = type(place.parent.module).forward is not torch.nn.Module.forward
    return is_collection and not has_forward and _is_entry(place.parent)


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name
