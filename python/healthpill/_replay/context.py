"""The settings under which a call ran, which a replay has to restore."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from healthpill._torch import compat


class Context(NamedTuple):
    """The dicts are by a device's type."""

    autocast: dict[str, Any]  # The dtype, where it is on.
    attention: list[str]  # The names of the backends that SDPA may use.
    random: dict[str, Any]  # The generators' states. Empty if they were not taken.


PLAIN = Context({}, list(compat.ATTENTION_BACKENDS), {})


def now(with_random: bool) -> Context:
    autocast = {
        each: torch.get_autocast_dtype(each)
        for each in ("cpu", "cuda")
        if torch.is_autocast_enabled(each)
    }
    attention = [name for name, is_on in compat.ATTENTION_BACKENDS.items() if is_on()]
    random = {key: each.get_state() for key, each in _generators().items()} if with_random else {}
    return Context(autocast, attention, random)


def restore_random(context: Context) -> None:
    for key, generator in _generators().items():
        if key in context.random:
            generator.set_state(context.random[key])


@contextlib.contextmanager
def restored(context: Context) -> Iterator[None]:
    """All but the random state."""
    with contextlib.ExitStack() as stack:
        for device, dtype in context.autocast.items():
            stack.enter_context(torch.autocast(device, dtype))
        stack.enter_context(sdpa_kernel([getattr(SDPBackend, each) for each in context.attention]))
        yield


def backend_settings() -> dict[str, Any]:
    """Those that hold for the whole process, by their paths under torch.backends."""
    return {path: operator.attrgetter(path)(torch.backends) for path in compat.BACKEND_SETTINGS}


def restore_backend_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns those that had to be changed."""
    changed = {}
    for path in filter(saved.__contains__, compat.BACKEND_SETTINGS):
        if backend_settings()[path] != saved[path]:
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, torch.backends), name, saved[path])
            changed[path] = saved[path]
    return changed


def _generators() -> dict[str, Any]:
    if not torch.cuda.is_initialized():
        return {"cpu": torch.default_generator}
    gpu = torch.cuda.default_generators[torch.cuda.current_device()]
    return {"cpu": torch.default_generator, "cuda": gpu}
