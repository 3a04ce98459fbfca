"""Watches the model's inputs, and its modules' outputs and their gradients."""

from typing import Any, Protocol

import torch

from healthpill._records import NO_LINE, Role
from healthpill._torch import compiled, source
from healthpill._torch.attachments import Attachments
from healthpill._torch.journal import INPUT, Entry, Journal
from healthpill._torch.names import Place, tensors_in
from healthpill._torch.ops.mode import Ops
from healthpill._torch.outline import Outline
from healthpill._torch.sighting import Sighting
from healthpill._torch.tensors import version_of

_current_graph_task = torch._C._current_graph_task_id
_NO_GRAPH_TASK = -1  # Outside a backward pass.
_is_compiling = torch.compiler.is_compiling
_WithoutModes = torch._C.DisableTorchFunction


class Calls(Protocol):
    """Is told when the trainer calls the model."""

    def notice_call(self, has_gradient: bool) -> None:
        """Also of one in compiled code, or of a module within the model."""

    def before_call(self) -> None: ...

    def after_call(self, has_gradient: bool) -> None: ...

    def follow_changes(self) -> bool:
        """Whether the model has changed, and its hooks have been made anew."""


class Outputs:
    def __init__(
        self,
        places: list[Place],
        journal: Journal,
        outline: Outline,
        ops: Ops | None,
        calls: Calls,
        attachments: Attachments,
    ) -> None:
        self.journal = journal
        self.outline = outline
        self.ops = ops
        self.calls = calls
        self.in_call = False
        self.in_training_pass = False  # Whether gradients were enabled when the model was called.
        self.saw_inner_module = False
        self.caller = NO_LINE
        self._last: Sighting | None = None

        recorder = journal.recorder
        names = {place.name for place in places}
        for place in places:
            module = place.module
            op = type(module).__name__.removeprefix("FSDP")
            name = place.name or _unused(op, names)
            if isinstance(module, torch.jit.ScriptModule):
                if place.parent is None or not isinstance(place.parent.module, type(module)):
                    recorder.note_blind_spot(
                        f"TorchScript hides the tensors of {name!r}. To see them, run it eagerly"
                    )
                continue
            is_entry = _is_entry(place)
            if is_entry:
                input_name = f"{name}:input" if place.name else _unused("input", names)
                inputs = _Tap(self, input_name, INPUT, None)
                attachments.attribute(module, "_healthpill_inputs", inputs)
                attachments.hook(
                    module, module.register_forward_pre_hook(_before, with_kwargs=True)
                )
            if recorder.wants(name) or is_entry:
                attachments.attribute(module, "_healthpill", _Tap(self, name, op, place))
                attachments.hook(module, module.register_forward_hook(_after))

    def end_step(self) -> None:
        self._last = None
        self.in_call = self.in_training_pass = False

    def see(self, name: str, tensor: Any, op_in_evaluation: str | None) -> None:
        """Records a tensor, and its gradient when that comes."""
        last, journal, search = self._last, self.journal, None
        version = version_of(tensor)
        # Checkpointing runs a forward pass again, of which only the gradients are new.
        is_first_run = _current_graph_task() == _NO_GRAPH_TASK
        if is_new := last is None or last.tensor() is not tensor or last.version != version:
            last = self._last = Sighting(journal, name, tensor, version)
            if is_first_run:
                last.reading = journal.read(name, tensor)
        else:
            last.names.insert(0, name)
        assert last is not None
        if self.ops is not None and (is_new or op_in_evaluation):
            search = self.ops.watched(tensor, name, last.reading)
        if is_first_run:
            journal.activation(name, last.reading, search, op_in_evaluation)

    def evaluate(self, name: str, tensor: Any, op: str | None) -> None:
        """With no `op`, the tensor gets no record."""
        if op is None and self.ops is None:
            return
        reading = self.journal.read(name, tensor)
        search = self.ops and self.ops.watched(tensor, f"eval:{name}", reading)
        self.journal.evaluation(Entry(name, Role.ACTIVATION, reading, search, op))


class _Tap:
    """What the hooks need of one module. It is kept on the module, so that all modules can share
    the same hooks, and so the same compiled code."""

    def __init__(self, outputs: Outputs, name: str, op: str, place: Place | None) -> None:
        self.outputs = outputs
        self.is_entry = place is not None and _is_entry(place)
        self.handle = compiled.enrol(self)
        self.recorder = outputs.journal.recorder
        self._name = name
        self._op = op
        self._place = place
        self._is_edge = place is None or self.is_entry
        self._is_outermost = place is not None and _is_outermost(place)
        self._knows_own_name = False  # Which is that of a lone output.

    def __deepcopy__(self, memo: object) -> None:
        """A module with a __deepcopy__ of its own copies our hooks, which then do nothing."""

    def observe(self, value: Any, arguments: Any) -> None:
        if torch._C._is_tracing():
            return
        outputs = self.outputs
        # Where the model's `forward` is called directly, its children stand in for it.
        is_edge = self._is_edge or (self._is_outermost and not outputs.in_call)
        op = self._op if is_edge else None
        try:
            with _WithoutModes():
                if op == INPUT:
                    for suffix, tensor in tensors_in(value):
                        outputs.journal.keep_input(self._name + suffix, tensor)
                if not (outputs.in_training_pass or torch.is_grad_enabled()):
                    self._observe_without_gradients(value, arguments, op)
                elif self._knows_own_name and type(value) is torch.Tensor and not op:
                    if outputs.outline.tracing:
                        self._trace(self._name, value, arguments)
                    outputs.see(self._name, value, op)
                else:
                    self._observe_all(value, arguments, op)
        except Exception as error:
            self.recorder.warn_once("hook", f"cannot watch {self._name!r}: {error!r}")

    def receive(self, suffix: str, tensor: Any, is_gradient: bool) -> None:
        """From compiled code."""
        journal = self.outputs.journal
        if self._op == INPUT:
            self.outputs.calls.notice_call(not suffix.startswith(_IN_EVALUATION))
        if journal.notice_capture() or not self.recorder.watching:
            return
        is_evaluation = suffix.startswith(_IN_EVALUATION) and not journal.is_inference
        if not (name := self._known_name(suffix.removeprefix(_IN_EVALUATION), is_compiled=True)):
            return
        op = self._op if self._is_edge else None
        if op == INPUT:
            journal.keep_input(name, tensor)
        if is_gradient:
            journal.gradient(name, Role.GRADIENT, journal.read(name, tensor))
        elif is_evaluation:
            journal.evaluation(Entry(name, Role.ACTIVATION, journal.read(name, tensor), None, op))
        elif _current_graph_task() == _NO_GRAPH_TASK:
            journal.activation(name, journal.read(name, tensor), None, op)
            if journal.is_inference and self.is_entry:
                journal.mark_as_result(name)

    def _observe_without_gradients(self, value: Any, arguments: Any, op: str | None) -> None:
        if self.outputs.journal.is_inference:
            self._observe_all(value, arguments, op)
        elif _current_graph_task() == _NO_GRAPH_TASK:
            for suffix, tensor in tensors_in(value):
                if self.recorder.wants(self._name + suffix):
                    self.outputs.evaluate(self._name + suffix, tensor, op)

    def _observe_all(self, value: Any, arguments: Any, op: str | None) -> None:
        outputs = self.outputs
        for suffix, tensor in tensors_in(value):
            if name := self._known_name(suffix):
                if outputs.outline.tracing:
                    self._trace(name, tensor, arguments)
                if op == INPUT:
                    outputs.outline.note_caller(name, outputs.caller)
                outputs.see(name, tensor, op)
                if outputs.journal.is_inference and op not in (None, INPUT):
                    outputs.journal.mark_as_result(name)

    def _trace(self, name: str, tensor: Any, arguments: Any) -> None:
        self.outputs.outline.trace(name, tensor, (each for _, each in tensors_in(arguments)))

    def _known_name(self, suffix: str, is_compiled: bool = False) -> str | None:
        name, place, outputs = self._name + suffix, self._place, self.outputs
        outputs.saw_inner_module |= place is not None and place.parent is not None
        if not outputs.outline.knows(name, self._op):
            if not self.recorder.wants(name):
                return None
            line = place and source.line_of(place)
            outputs.outline.add(name, self._op, line or outputs.caller, is_compiled and bool(place))
        self._knows_own_name |= not suffix and not is_compiled
        return name


@compiled.only_inlined
def _before(module: Any, args: Any, kwargs: Any) -> None:
    tap = module._healthpill_inputs
    if tap is None:
        return
    inputs = {**dict(enumerate(args)), **kwargs}
    if _is_compiling():
        _tap_compiled(tap, inputs, with_gradients=False, is_edge=True)
        return
    tap.outputs.calls.before_call()
    # It is a new one if the model has changed, and gone if the model has lost this module.
    if (tap := getattr(module, "_healthpill_inputs", None)) is None:
        return
    outputs = tap.outputs
    if not outputs.journal.notice_capture() and tap.recorder.watching:
        outputs.in_call, outputs.in_training_pass = True, torch.is_grad_enabled()
        if outputs.in_training_pass:
            outputs.journal.last_forward_step = tap.recorder.step
        outputs.caller = source.calling_line()
        tap.observe(inputs, ())
        if outputs.ops is not None:
            outputs.ops.enter_model()


@compiled.only_inlined
def _after(module: Any, args: Any, output: Any) -> None:
    tap = module._healthpill
    if tap is None:
        return
    if _is_compiling():
        _tap_compiled(tap, output, with_gradients=True, is_edge=tap.is_entry)
        return
    if not tap.outputs.in_call:
        tap.outputs.calls.notice_call(torch.is_grad_enabled())
        if tap.outputs.calls.follow_changes():
            tap = getattr(module, "_healthpill", tap)
    if tap.recorder.watching:
        tap.observe(output, args)
    if tap.is_entry:
        outputs = tap.outputs
        outputs.in_call = outputs.in_training_pass = False
        if outputs.ops is not None:
            outputs.ops.exit_model()
        outputs.calls.after_call(torch.is_grad_enabled())


_IN_EVALUATION = "!"  # Before the suffix of a tensor that compiled code computed without gradients.


def _tap_compiled(tap: _Tap, value: Any, with_gradients: bool, is_edge: bool) -> None:
    prefix = "" if torch.is_grad_enabled() else _IN_EVALUATION
    if is_edge or not prefix:
        for suffix, tensor in tensors_in(value):
            compiled.tap(tensor, tap.handle, prefix + suffix, with_gradients)


def _is_entry(place: Place) -> bool:
    """Whether the trainer calls it: the model, or one of a collection of models, as in a GAN."""
    return place.parent is None or (_is_collection(place.parent) and _is_entry(place.parent))


def _is_outermost(place: Place) -> bool:
    """Whether an entry's `forward` calls it."""
    parent = place.parent
    return parent is not None and (
        _is_entry(parent) or (_is_collection(parent) and _is_outermost(parent))
    )


def _is_collection(place: Place) -> bool:
    """One that has a `forward` is one model."""
    has_forward = type(place.module).forward is not torch.nn.Module.forward
    return isinstance(place.module, torch.nn.ModuleDict | torch.nn.ModuleList) and not has_forward


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name
