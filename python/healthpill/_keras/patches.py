"""Attributes that are replaced for a while."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Goes round `__setattr__`, with which Keras would track and save what is assigned."""

    def __init__(self) -> None:
        self._replaced: list[tuple[dict[str, Any], str, object, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        attributes = vars(owner)
        self._replaced.append((attributes, name, attributes.get(name, _ABSENT), value))
        attributes[name] = value

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Calls of the method become `around(method, ...)`."""
        method = getattr(owner, name)

        @functools.wraps(method, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs)

        self.set(owner, name, wrapper)

    def undo(self) -> None:
        """What someone else has replaced since then stays."""
        while self._replaced:
            attributes, name, before, value = self._replaced.pop()
            if attributes.get(name) is not value:
                continue
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
