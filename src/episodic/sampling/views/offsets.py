"""Each field at its own steps from the anchor, such as two frames and a chunk of actions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index
from episodic.primitives.checks import as_integers, checked_names
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.settings import MOST_STEPS, checked_pad, checked_text
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Leaf, Reader, View
from episodic.sampling.views.padding import Surroundings
from episodic.storage.store import Store

_MOST_OFFSETS = 1_000_000  # for one field


@dataclass(frozen=True)
class Offsets(View):
    """Each field that `fields` names, at its own k steps from the anchor, as [B, k, ...].

    Steps outside the episode repeat its edge, or are zero with `pad="zero"`. With `pad=None`,
    anchors that would need them are not eligible. `batch[prefix + "mask"][name]` is [B, k], and
    false on padding. It may be listed after another view; `prefix` then keeps their keys apart.

    >>> import episodic as ep
    >>> data = ep.Episodes.from_list([{"x": [10, 11, 12]}])
    >>> batch = ep.Sampler(data, Offsets({"x": [-1, 0, 2]})).get(0)
    >>> batch["x"].tolist(), batch["mask"]["x"].tolist()
    ([10, 10, 12], [False, True, True])
    """

    default_by: ClassVar[str] = "uniform"

    fields: Mapping[str, Any]
    pad: str | None = "edge"
    prefix: str = ""

    def __post_init__(self) -> None:
        self._check("fields", _checked_offsets)
        self._check("pad", checked_pad)
        self._check("prefix", checked_text)

    def eligibility(self, store: Store) -> Eligibility:
        ahead = max(0, *map(max, self.fields.values()))
        return Eligibility(
            behind=-min(0, *map(min, self.fields.values())),
            padded=self.pad is not None,
            ahead=ahead,
            overhang=0 if self.pad is None else ahead,
            reads_next=base.names_next_obs(self.fields),
        )

    def leaves(self, store: Store) -> list[Leaf]:
        return [leaf for name in self.fields for leaf in self._leaves_of(store, name)]

    def _leaves_of(self, store: Store, name: str) -> list[Leaf]:
        leaves = []
        for key, column, length in base.chosen_leaves(store, [name], len(self.fields[name])):
            field, *rest = base.path_of(key)
            leaves.append(Leaf(base.key_of((f"{self.prefix}{field}", *rest)), column, length))
        return leaves

    def added_keys(self) -> list[str]:
        return [f"{self.prefix}mask"]

    def reader(self, store: Store, leaves: list[Leaf]) -> Reader:
        names_by_steps: dict[tuple[int, ...], list[str]] = {}
        for name, steps in self.fields.items():
            names_by_steps.setdefault(steps, []).append(name)
        groups = [
            (np.array(steps, INT), {name: self._leaves_of(store, name) for name in names})
            for steps, names in names_by_steps.items()
        ]
        return functools.partial(self._read, store, groups, base.names_next_obs(self.fields))

    def _read(
        self,
        store: Store,
        groups: list[tuple[Index, dict[str, list[Leaf]]]],
        reads_next: bool,
        anchors: Index,
    ) -> FlatBatch:
        around = Surroundings(store, anchors, reads_next, self.pad)
        batch: FlatBatch = {}
        for steps, leaves_by_name in groups:
            rows, padding = around.rows(steps)
            for name, leaves in leaves_by_name.items():
                batch[f"{self.prefix}mask", name] = ~padding
                for key, column, _ in leaves:
                    batch[key] = around.read(column, rows, padding)
        return batch


def _checked_offsets(argument: str, fields: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(fields, Mapping) or not fields:
        raise ValueError(
            'Offsets takes a dict from field to steps, such as {"action": range(16)}, '
            f"not {fields!r}"
        )
    names = checked_names(argument, list(fields))
    for name, other in itertools.permutations(names, 2):
        if nest.prefix_named(tuple(other.split("/")), name):
            raise ValueError(f"Offsets names {other!r} twice, since it is part of {name!r}")
    return {name: _checked_steps(f"the offsets of {name}", fields[name]) for name in names}


def _checked_steps(name: str, steps: Any) -> tuple[int, ...]:
    is_list = isinstance(steps, Iterable) and not isinstance(steps, str | Mapping)
    listed = list(itertools.islice(steps, _MOST_OFFSETS + 1)) if is_list else []
    numbers = as_integers(name, listed)
    if numbers.ndim != 1 or not 0 < len(numbers) <= _MOST_OFFSETS:
        raise ValueError(f"{name} must be a list of 1 to {_MOST_OFFSETS:,} integers, such as [0]")
    if numbers.min() < -MOST_STEPS or numbers.max() > MOST_STEPS:
        raise ValueError(f"{name} must be within {MOST_STEPS:,} steps of the anchor")
    return tuple(numbers.tolist())
