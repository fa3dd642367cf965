"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

# None for a leaf, else (container type, dict keys, structures of the children).
type Structure = tuple[type, tuple[Hashable, ...], tuple[Any, ...]] | None


def flatten(tree: Any, keep_whole: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of a tree, in order, and a hashable description of the rest. `keep_whole` makes containers leaves."""
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, keep_whole)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _build(structure, iter(leaves))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def _collect(tree: Any, leaves: list[Any], keep_whole: Callable[[Any], bool] | None) -> Structure:
    kind = None if keep_whole is not None and keep_whole(tree) else type(tree)
    if kind is dict:
        return dict, tuple(tree), tuple([_collect(child, leaves, keep_whole) for child in tree.values()])
    if kind is list or kind is tuple or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return type(tree), (), tuple([_collect(child, leaves, keep_whole) for child in tree])
    leaves.append(tree)
    return None


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, branches = structure
    children = [_build(branch, leaves) for branch in branches]
    if kind is dict:
        return dict(zip(keys, children, strict=True))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)
