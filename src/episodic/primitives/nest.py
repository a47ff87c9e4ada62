"""Nests of dicts and tuples. Users see nests; inside, a nest is a flat dict from path to leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

Nest: TypeAlias = Any
Path: TypeAlias = tuple[str | int, ...]  # a string is a dict key, an integer a place in a tuple
Leaf = TypeVar("Leaf")


def flatten(nest: Nest, prefix: Path = ()) -> dict[Path, Any]:
    """The leaves by path. A list is a leaf, as it is to NumPy.

    >>> flatten({"a": 1, "b": (2, 3)})
    {('a',): 1, ('b', 0): 2, ('b', 1): 3}
    """
    children: Iterable[tuple[str | int, Any]]
    if isinstance(nest, tuple):
        children = enumerate(nest)
    elif isinstance(nest, Mapping):
        children = nest.items()
        for key in nest.keys():  # noqa: SIM118  (iterating a TensorDict gives its rows)
            if not isinstance(key, str):
                raise ValueError(f"{name_of(prefix) or 'a nest'} has the key {key!r}; use strings")
    else:
        return {prefix: nest}
    flat: dict[Path, Any] = {}
    for key, child in children:
        if type(child) is np.ndarray:
            flat[(*prefix, key)] = child
        else:
            flat.update(flatten(child, (*prefix, key)))
    return flat


def unflatten(flat: Mapping[Any, Any]) -> dict[str, Nest]:
    """The inverse of `flatten`, for a dict. A plain string stands for a path of one key.

    >>> unflatten({"a": 1, ("b", 0): 2, ("b", 1): 3})
    {'a': 1, 'b': (2, 3)}
    """
    root: dict[Any, Any] = {}
    branches = []
    for path, leaf in flat.items():
        if isinstance(path, str):
            root[path] = leaf
            continue
        node = root
        for key in path[:-1]:
            if key not in node:
                node[key] = {}
                branches.append((node, key))
            node = node[key]
        node[path[-1]] = leaf
    for parent, key in reversed(branches):
        node = parent[key]
        if isinstance(next(iter(node)), int):
            parent[key] = tuple(node[place] for place in sorted(node))
    return root


def map_leaves(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """A nest of the same form, of `function(leaf)`."""
    if type(nest) is np.ndarray:  # checking for a Mapping is slow
        return function(nest)
    if isinstance(nest, tuple):
        return tuple(map_leaves(function, child) for child in nest)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, child) for key, child in nest.items()}
    return function(nest)


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def names_of(paths: Iterable[Path]) -> str:
    return ", ".join(map(name_of, paths)) or "nothing"


def under(flat: Mapping[Path, Leaf], field: str) -> dict[Path, Leaf]:
    """The leaves of one top-level field."""
    return {path: leaf for path, leaf in flat.items() if path[0] == field}


def prefix_named(path: Path, name: str) -> Path | None:
    """The start of `path` that is written `name`, if there is one.

    >>> prefix_named(("infos", "arm", 0), "infos/arm")
    ('infos', 'arm')
    """
    starts = (path[:depth] for depth in range(1, len(path) + 1))
    return next((start for start in starts if name_of(start) == name), None)


def matching(paths: Iterable[Path], name: str) -> list[Path]:
    """The paths at or below `name`, such as "infos/qpos". A name that matches none is an error."""
    known = list(paths)
    found = [path for path in known if prefix_named(path, name)]
    if not found:
        raise UnknownFieldError(f"there is no field {name!r}; the fields are {names_of(known)}")
    return found


def require_same_paths(expected: Iterable[Path], given: Iterable[Path], where: str) -> None:
    """Refuse a missing or a new field."""
    wanted, got = dict.fromkeys(expected), dict.fromkeys(given)
    if wanted.keys() == got.keys():
        return
    missing = [path for path in wanted if path not in got]
    new = [path for path in got if path not in wanted]
    faults = [f"lacks {names_of(missing)}"] if missing else []
    faults += [f"has the new field {names_of(new)}"] if new else []
    raise ValueError(f"{where} {' and '.join(faults)}; give exactly {names_of(wanted)}")


class UnknownFieldError(KeyError, ValueError):
    """A KeyError to `data[name]` and a ValueError to `fields=[name]`."""

    __str__ = ValueError.__str__
