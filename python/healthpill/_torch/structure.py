"""The hooks on a model's modules, parameters and buffers, which follow changes to the model."""

import weakref
from typing import Any

import torch
from torch.nn.modules import module as modules

from healthpill._records import OperandKind
from healthpill._torch import names
from healthpill._torch.attachments import Attachments
from healthpill._torch.buffers import Buffers
from healthpill._torch.journal import Journal
from healthpill._torch.ops.mode import Ops
from healthpill._torch.outline import Outline
from healthpill._torch.outputs import Calls, Outputs
from healthpill._torch.parameters import Parameters


class Structure:
    def __init__(
        self, model: Any, optimizers: list[Any], journal: Journal, ops: Ops | None, calls: Calls
    ) -> None:
        self.has_changed = False
        self.outline = Outline(journal.recorder, lambda tensor: self.parameters.name_of(tensor))
        self._model = weakref.ref(model)
        self._optimizers = optimizers
        self._journal = journal
        self._ops = ops
        self._calls = calls
        self._attachments = Attachments()
        self._named: dict[int, Any] = {}  # By id, the tensors whose names the op log has.
        self._has_recorded_buffers = False
        self._attach()
        self._record_bad_state()

    def follow_changes(self) -> None:
        if self.has_changed and (model := self._model()) is not None:
            self.has_changed = False
            has_new_parameters = not all(map(self.parameters.name_of, model.parameters()))
            self.detach()
            self.outline.tracing = True
            self._attach()
            if has_new_parameters:
                self._record_bad_state()

    def follow_replaced_parameters(self) -> None:
        """A trainer may have sharded the model since `watch`."""
        if (model := self._model()) is not None:
            self.has_changed |= not all(map(self.parameters.name_of, model.parameters()))
            self.follow_changes()

    def add_optimizer(self, optimizer: Any) -> None:
        self.parameters.record_bad_state(optimizer)
        self._watch_loading(optimizer)

    def begin_step(self) -> None:
        self.parameters.hook_trainable()
        self._tell_names_to_ops()

    def record_buffers(self) -> None:
        """Once a step, and before the weights."""
        if not self._has_recorded_buffers:
            self._has_recorded_buffers = True
            self.buffers.record()

    def end_step(self) -> None:
        self._has_recorded_buffers = False
        self.outputs.end_step()
        self.outline.end_step()

    def detach(self) -> None:
        self._attachments.remove()
        self._forget_names()

    def _record_bad_state(self) -> None:
        """Waits for the GPU."""
        self.parameters.record_bad_weights()
        for optimizer in self._optimizers:
            self.parameters.record_bad_state(optimizer)

    def _watch_loading(self, optimizer: Any) -> None:
        record = self.parameters.record_bad_state
        self._attachments.handle(optimizer.register_load_state_dict_post_hook(record))

    def _tell_names_to_ops(self) -> None:
        """A buffer is another tensor after each assignment."""
        if self._ops is None:
            return
        self._forget_names()
        known = self._ops.log.names
        for name, tensor in self.parameters.named():
            known[id(tensor)], self._named[id(tensor)] = (name, OperandKind.COMPUTED), tensor
        for name, _, tensor in self.buffers.named():
            known[id(tensor)], self._named[id(tensor)] = (name, OperandKind.BUFFER), tensor

    def _attach(self) -> None:
        places = list(names.places(self._model()))
        journal, attachments = self._journal, self._attachments
        self._modules = {id(place.module) for place in places}
        self.parameters = Parameters(places, self._optimizers, journal, attachments)
        self.buffers = Buffers(places, journal)
        self.outputs = Outputs(places, journal, self.outline, self._ops, self._calls, attachments)
        self._tell_names_to_ops()
        for optimizer in self._optimizers:
            self._watch_loading(optimizer)
        # PyTorch keeps these hooks for the whole process, so they must not keep the model alive.
        note_change = weakref.WeakMethod(self._note_change)

        def on_registration(module: Any, name: str, value: Any) -> None:
            if not torch.compiler.is_compiling() and (method := note_change()) is not None:
                method(module, name, value)

        attachments.handle(modules.register_module_module_registration_hook(on_registration))
        attachments.handle(modules.register_module_parameter_registration_hook(on_registration))

    def _note_change(self, module: Any, name: str, value: Any) -> None:
        """FSDP assigns to the same parameters all the time."""
        if id(module) in self._modules:
            is_new = module._parameters.get(name) is None
            self.has_changed |= is_new and module._modules.get(name) is not value

    def _forget_names(self) -> None:
        if self._ops is not None:
            for key in self._named:
                self._ops.log.names.pop(key, None)
        self._named.clear()
