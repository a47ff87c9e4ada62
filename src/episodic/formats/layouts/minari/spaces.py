"""Minari's serialized spaces: reading them, and making them from values."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, pieces
from episodic.primitives.checks import range_of
from episodic.primitives.nest import Nest, Path
from episodic.sources.episodes import Episodes

Space = dict[str, Any]
SPACES = {"obs": "observation_space", "action": "action_space"}  # their keys in the metadata


def declared_spaces(metadata: Mapping[str, Any]) -> dict[Path, Space]:
    """The space of each leaf of `obs` and `action`, where the metadata has them."""
    return {
        path: space
        for field, key in SPACES.items()
        if isinstance(metadata.get(key), str)
        for path, space in space_leaves(json.loads(metadata[key].encode()), (field,)).items()
    }


def space_leaves(space: Space, path: Path) -> dict[Path, Space]:
    """The spaces inside a serialized Dict or Tuple space, by path."""
    children = space.get("subspaces")
    if children is None:
        return {path: space}
    pairs = children.items() if isinstance(children, dict) else enumerate(children)
    return {
        p: leaf for key, child in pairs for p, leaf in space_leaves(child, (*path, key)).items()
    }


def space_for(field: str, data: Episodes, declared: Any) -> str:
    """The serialized space of `obs` or `action`: the `declared` one if the values still fit it, as
    they may not after `map_obs`, and otherwise one made from them."""
    columns, _, finals, _ = data.parts
    leaves = {
        path: _Leaf([column, *([finals[path]] if finals and path in finals else [])])
        for path, column in nest.under(columns, field).items()
    }
    if isinstance(declared, str):
        spaces = space_leaves(json.loads(declared.encode()), (field,))
        if spaces.keys() == leaves.keys() and all(leaves[p].fits(s) for p, s in spaces.items()):
            return declared
    return json.dumps(_space_of(nest.unflatten(leaves)[field], field))


class _Leaf:
    """All the values of one leaf of a space, which are looked at a piece at a time."""

    def __init__(self, columns: list[Array]) -> None:
        self._columns, self.dtype, self.shape = columns, columns[0].dtype, columns[0].shape[1:]

    def _pieces(self) -> Iterator[Array]:
        return (column[rows] for column in self._columns for rows in pieces(column))

    def lies_within(self, low: Any, high: Any) -> bool:
        least, greatest = range_of(self.dtype)
        if np.all(np.asarray(low) <= least) and np.all(np.asarray(high) >= greatest):
            return True
        return all(
            (piece.min(0) >= low).all() and (piece.max(0) <= high).all() for piece in self._pieces()
        )

    def range_with_zero(self) -> tuple[int, int]:
        ends = [0, *(int(end) for piece in self._pieces() for end in (piece.min(), piece.max()))]
        return min(ends), max(ends)

    def texts(self) -> set[str]:
        return {text for piece in self._pieces() for text in piece.tolist()}

    def fits(self, space: Space) -> bool:
        if space["type"] == "Text":
            lengths = range(space["min_length"], space["max_length"] + 1)
            allowed = set(space["charset"])
            is_text = self.dtype.kind == "U" and not self.shape
            return is_text and all(len(t) in lengths and set(t) <= allowed for t in self.texts())
        if space["type"] == "Box":
            same = tuple(space["shape"]) == self.shape and space["dtype"] == self.dtype.name
            return same and self.lies_within(space["low"], space["high"])
        if space["type"] == "MultiBinary":
            shape, low, count = tuple(np.atleast_1d(space["n"]).tolist()), np.array(0), np.array(2)
        else:  # Discrete or MultiDiscrete
            count = np.array(space.get("nvec", space.get("n")))
            shape, low = count.shape, np.array(space.get("start", 0))
        is_whole = self.dtype.kind in "biu"
        return is_whole and shape == self.shape and self.lies_within(low, low + count - 1)


def _space_of(leaves: Nest, field: str) -> Space:
    """Integer actions are Discrete over the values seen. All else is as wide as its dtype."""
    if isinstance(leaves, dict):
        children = {key: _space_of(child, field) for key, child in leaves.items()}
        return {"type": "Dict", "subspaces": children}
    if isinstance(leaves, tuple):
        return {"type": "Tuple", "subspaces": [_space_of(child, field) for child in leaves]}
    dtype, shape = leaves.dtype, leaves.shape
    if dtype.kind == "U" and not shape:
        characters = "".join(sorted(set("".join(leaves.texts()))))
        longest = dtype.itemsize // 4
        return {"type": "Text", "min_length": 0, "max_length": longest, "charset": characters}
    if dtype.kind not in "biuf":
        raise ValueError(
            f"Minari has no space for {field} of dtype {dtype}{list(shape) or ''}; convert it, or "
            "use our own format"
        )
    if field == "action" and dtype.kind in "iu" and not shape and np.can_cast(dtype, np.int64):
        least, greatest = leaves.range_with_zero()
        if greatest - least < np.iinfo(np.int64).max:
            # Always int64: `n` must fit the dtype too, and older Gymnasium knows no other.
            return {"type": "Discrete", "dtype": "int64", "start": least, "n": greatest - least + 1}
    low, high = (np.full(shape, bound, dtype).tolist() for bound in range_of(dtype))
    return {"type": "Box", "dtype": dtype.name, "shape": list(shape), "low": low, "high": high}
