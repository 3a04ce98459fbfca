"""Watches parameters: their gradients, their values, and the optimizer's state for them."""

import functools
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from healthpill._native import Pill
from healthpill._records import Node, Reading, Record, Role
from healthpill._torch import compiled, source
from healthpill._torch.attachments import Attachments
from healthpill._torch.journal import Journal
from healthpill._torch.names import Place, join


class Parameters:
    def __init__(
        self, places: list[Place], optimizers: list[Any], journal: Journal, attachments: Attachments
    ) -> None:
        self._optimizers = optimizers
        self._journal = journal
        self._recorder = journal.recorder
        self._attachments = attachments
        # Tensors hash by identity. Tied ones have their first name.
        self._names: dict[Any, str] = {}
        self._stand_ins: dict[Any, str] = {}  # FSDP's gathered parameters.
        self._hooked: set[Any] = set()
        self._slots = [(place, key) for place in places for key in place.module._parameters]
        caller = source.calling_line()
        for place, key, parameter in self._filled_slots():
            if parameter not in self._names:
                name = self._names[parameter] = join(place.name, key)
                file, line = source.line_of(place) or caller
                if self._recorder.wants(name):
                    self._recorder.describe(Node(name, "Parameter", file=file, line=line))
        sharded = [place for place in places if hasattr(place.module, "unshard")]
        self._is_sharded = bool(sharded)
        for place in sharded:
            hook = torch.compiler.disable(functools.partial(self._hook_stand_ins, place.name))
            attachments.hook(place.module, place.module.register_forward_pre_hook(hook))
        self._at_rest = {(id(place), key): value for place, key, value in self._filled_slots()}
        self._units_hooked: set[str] = set()
        self.hook_trainable()
        self._record_bad_weights()
        model = places[0].module
        if not isinstance(model, torch.jit.ScriptModule):
            # A function, which a deep copy would share, where a method's object would be copied.
            handle = model.register_load_state_dict_post_hook(lambda *_: self._record_bad_weights())
            attachments.hook(model, handle)

    def name_of(self, tensor: Any) -> str | None:
        return self._names.get(tensor) or self._stand_ins.get(tensor)

    def hook_trainable(self) -> None:
        """Parameters may be unfrozen, or given to an optimizer, at any step."""
        for number, optimizer in enumerate(self._optimizers):
            for index, parameter in enumerate(_parameters_of(optimizer)):
                if parameter not in self._names:
                    self._names[parameter] = f"optimizer{number or ''}.params.{index}"
        for parameter, name in self._names.items():
            # A shard's hook would see the average, where the rank's own gradient is wanted.
            if not (self._is_sharded and hasattr(parameter, "placements")):
                self._hook(parameter, name)
        self._units_hooked.clear()

    def record_gradients(self, optimizer: Any) -> list[Pill]:
        pills = []
        for name, parameter in self._wanted(_parameters_of(optimizer)):
            if parameter.grad is not None:
                reading = self._recorder.read(name, parameter.grad)
                self._add(name, Role.GRADIENT, reading)
                if isinstance(reading, Reading) and reading.pill is not None:
                    pills.append(reading.pill)
        return pills

    def record_state(self, optimizer: Any) -> None:
        for owner, parameter in self._wanted(optimizer.state):
            state = optimizer.state[parameter]
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and key != "step":
                    name = f"{owner}:{key}"
                    self._recorder.describe(Node(name, type(optimizer).__name__, (owner,)))
                    self._add(name, Role.OPTIMIZER, self._recorder.read(name, value))

    def record_weights(self, optimizer: Any | None, frozen_too: bool) -> None:
        """The optimizer's; or with None, those that no optimizer has."""
        if optimizer is None:
            owned = {each for owner in self._optimizers for each in _parameters_of(owner)}
            parameters = [each for each in self._names if each not in owned]
        else:
            parameters = list(_parameters_of(optimizer))
        for name, parameter in self._wanted(parameters):
            if frozen_too or parameter.requires_grad:
                self._add(name, Role.WEIGHT, self._recorder.read(name, parameter))

    def _record_bad_weights(self) -> None:
        """Before they are used, so that a spoiled checkpoint is not blamed on the first module."""
        if not self._recorder.watching:
            return
        for name, parameter in self._wanted(self._names):
            reading = self._recorder.read(name, parameter)
            if isinstance(reading, Reading) and reading.pill and not is_finite(reading.pill):
                self._add(name, Role.WEIGHT, reading)

    def _wanted(self, parameters: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for parameter in parameters:
            name = self._names.get(parameter)
            if name and self._recorder.wants(name) and not torch.nn.parameter.is_lazy(parameter):
                yield name, parameter

    def _add(self, name: str, role: Role, reading: Reading | str) -> None:
        self._recorder.add(Record(name, role, reading, time.time_ns(), None))

    def _filled_slots(self) -> Iterator[tuple[Place, str, Any]]:
        for place, key in self._slots:
            if (parameter := place.module._parameters.get(key)) is not None:
                yield place, key, parameter

    def _hook(self, parameter: Any, name: str) -> None:
        if parameter in self._hooked or not parameter.requires_grad:
            return
        if not self._recorder.wants(name) or torch.nn.parameter.is_lazy(parameter):
            return
        self._hooked.add(parameter)
        # Weakly, since the garbage collector cannot see a cycle through a parameter's hook.
        hook = functools.partial(_on_local_gradient, weakref.ref(self._journal), name)
        self._attachments.handle(parameter.register_post_accumulate_grad_hook(hook))

    def _hook_stand_ins(self, unit: str, module: Any, args: Any) -> None:
        """While one of FSDP's units runs, gathered parameters take the places of its shards."""
        if unit in self._units_hooked or not self._recorder.watching:
            return
        self._units_hooked.add(unit)
        for place, key, parameter in self._filled_slots():
            shard = self._at_rest.get((id(place), key))
            if shard is not None and parameter is not shard:
                self._hook(parameter, self._stand_ins.setdefault(parameter, self._names[shard]))


@compiled.only_inlined
def _on_local_gradient(owner: "weakref.ref[Journal]", name: str, parameter: Any) -> None:
    journal = owner()
    if journal is not None and journal.recorder.watching and parameter.grad is not None:
        journal.gradient(name, Role.LOCAL_GRADIENT, journal.recorder.read(name, parameter.grad))


def is_finite(pill: Pill) -> bool:
    return pill.nan + pill.neg_inf + pill.pos_inf == 0


def _parameters_of(optimizer: Any) -> Iterator[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]
