"""What modules, parameters and the tensors inside an output are called."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

# Where torch.compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Place(NamedTuple):
    name: str  # Empty for the model itself.
    module: Any
    parent: "Place | None"
    attribute: str  # Of the parent.


def unwrap(module: Any) -> Any:
    for key, child in module._modules.items():
        if key in _WRAPPED or (key == "module" and isinstance(module, _PARALLEL)):
            return unwrap(child)
    return module


def places(model: Any) -> Iterator[Place]:
    """Each module once, as `named_modules` gives them, but as if there were no wrappers."""
    seen = set()
    pending = [Place("", unwrap(model), None, "")]
    while pending:
        place = pending.pop()
        if id(place.module) in seen:
            continue
        seen.add(id(place.module))
        yield place
        for key, child in reversed(place.module._modules.items()):
            if child is not None:
                pending.append(Place(join(place.name, key), unwrap(child), place, key))


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def tensors_in(value: Any) -> list[tuple[str, Any]]:
    """Each with a suffix for its name, such as ":logits"; a lone tensor needs none."""
    if isinstance(value, torch.Tensor):
        return [("", value)]
    found = _nested_tensors(value, "")
    return [("", found[0][1])] if len(found) == 1 else found


def _nested_tensors(value: Any, suffix: str) -> list[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        return [(suffix, value)]
    children: list[tuple[Any, Any]] = []
    if isinstance(value, (tuple, list)):
        children = list(enumerate(value))
    elif isinstance(value, Mapping):
        children = list(value.items())
    elif hasattr(type(value), "__dataclass_fields__"):
        children = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    found = []
    for key, child in children:
        found += _nested_tensors(child, f"{suffix}:{key}")
    return found
