"""Pytrees: flattening nested lists, tuples and dicts into leaves, and rebuilding them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

# None for a leaf, else (container type, dict keys, structures of the children).
type Structure = tuple[type, tuple[Hashable, ...], tuple[Any, ...]] | None


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of a tree, in order, and a hashable description of the rest. `is_leaf` makes containers leaves."""
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, is_leaf)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _build(structure, iter(leaves))


def leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """The leaves of a tree that has this structure, in its order, however dicts order their keys. Else None."""
    leaves, found = flatten(tree)
    if found == structure:
        return leaves
    if found is None or structure is None or found[0] is not structure[0] or len(found[2]) != len(structure[2]):
        return None
    if set(found[1]) != set(structure[1]):
        return None
    children = [tree[key] for key in structure[1]] if found[0] is dict else tree
    parts = list(map(leaves_like, structure[2], children))
    return None if None in parts else [leaf for part in parts for leaf in part or ()]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])


def _collect(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None) -> Structure:
    kind = None if is_leaf is not None and is_leaf(tree) else type(tree)
    if kind is dict:
        return dict, tuple(tree), tuple([_collect(child, leaves, is_leaf) for child in tree.values()])
    if kind is list or kind is tuple or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return type(tree), (), tuple([_collect(child, leaves, is_leaf) for child in tree])
    leaves.append(tree)
    return None


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, subtrees = structure
    children = [next(leaves) if subtree is None else _build(subtree, leaves) for subtree in subtrees]
    if kind is dict:
        return dict(zip(keys, children, strict=True))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)
