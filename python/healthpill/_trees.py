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
    if _is_pytree(tree):
        tree_util = sys.modules["jax"].tree_util
        children, _ = tree_util.tree_flatten_with_path(tree, lambda node: node is not tree)
        # A model's pytree may hold its activation functions.
        return [
            (tree_util.keystr(key, simple=True), child)
            for key, child in children
            if not callable(child) or _is_pytree(child)
        ]
    if hasattr(tree, "shape") and hasattr(tree, "dtype"):
        return None
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return None


def _is_pytree(tree: Any) -> bool:
    """JAX takes a sparse array for a pytree of its values and their indices."""
    jax, sparse = sys.modules.get("jax"), sys.modules.get("jax.experimental.sparse")
    if jax is None or tree is None or (sparse and isinstance(tree, sparse.JAXSparse)):
        return False
    return not jax.tree_util.all_leaves([tree])


def _is_numbers(sequence: list[Any] | tuple[Any, ...]) -> bool:
    return bool(sequence) and all(isinstance(item, int | float | complex) for item in sequence)
