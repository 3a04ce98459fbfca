"""All that a watcher puts on the user's objects, which their copies and pickles do not get."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_load_state_dict_post_hooks",
)


@dataclass(eq=False)
class _Additions:
    """It stands in for the owner's `__getstate__`, and leaves them out."""

    owner: Any
    attributes: list[str] = field(default_factory=lambda: ["__getstate__"])
    hook_ids: list[int] = field(default_factory=list)

    def __call__(self) -> dict[str, Any]:
        kind: Any = type(self.owner)
        state: dict[str, Any] = kind.__getstate__(self.owner)
        state = {key: value for key, value in state.items() if key not in self.attributes}
        for table in filter(state.__contains__, _HOOK_TABLES):
            state[table] = copy.copy(state[table])
            for hook_id in self.hook_ids:
                state[table].pop(hook_id, None)
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Additions":
        """An owner with a __deepcopy__ of its own copies this, and the twin has its own state."""
        return _Additions(memo.get(id(self.owner), self.owner), self.attributes, self.hook_ids)


class Attachments:
    def __init__(self) -> None:
        self._additions: dict[int, _Additions] = {}
        self._undo = contextlib.ExitStack()

    def attribute(self, owner: Any, name: str, value: object) -> None:
        self._additions_to(owner).attributes.append(name)
        self._set(owner, name, value)

    def hook(self, module: Any, handle: Any) -> None:
        self._additions_to(module).hook_ids.append(handle.id)
        self.handle(handle)

    def handle(self, handle: Any) -> None:
        """A hook on an optimizer or a tensor, which PyTorch itself leaves out of copies."""
        self._undo.callback(handle.remove)

    def on_removal(self, undo: Callable[[], None]) -> None:
        self._undo.callback(undo)

    def remove(self) -> None:
        self._undo.close()
        self._additions.clear()

    def _set(self, owner: Any, name: str, value: object) -> None:
        own = vars(owner)
        if name in own:
            self._undo.callback(own.__setitem__, name, own[name])
        else:
            self._undo.callback(own.pop, name, None)
        own[name] = value

    def _additions_to(self, owner: Any) -> _Additions:
        if id(owner) not in self._additions:
            additions = self._additions[id(owner)] = _Additions(owner)
            # Both pickle and copy look for this on the object before its class.
            self._set(owner, "__getstate__", additions)
        return self._additions[id(owner)]
