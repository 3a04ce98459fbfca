"""Nested containers of tensors, as a flat list."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

Path = tuple[str, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In the containers' own order, and without None. A list of plain numbers is one leaf."""
    children = _children(tree)
    if children is None:
        if tree is not None:
            yield path, tree
        return
    for key, child in children:
        yield from leaves(child, (*path, str(key)))


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return list(zip(tree._fields, tree, strict=True))
    if isinstance(tree, list | tuple):
        return None if _is_numbers(tree) else list(enumerate(tree))
    if hasattr(tree, "shape") and hasattr(tree, "dtype"):
        return None
    jax = sys.modules.get("jax")
    if jax is not None and tree is not None and not jax.tree_util.all_leaves([tree]):
        children, _ = jax.tree_util.tree_flatten_with_path(tree, lambda node: node is not tree)
        return [(jax.tree_util.keystr(key, simple=True), child) for key, child in children]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def _is_numbers(sequence: list[Any] | tuple[Any, ...]) -> bool:
    return bool(sequence) and all(isinstance(item, int | float | complex) for item in sequence)
