"""What every view has in common, and the meaning of `fields=`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

from episodic.primitives import nest
from episodic.primitives.arrays import Index
from episodic.primitives.nest import Path
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.settings import Settings
from episodic.storage import columns
from episodic.storage.columns import Column
from episodic.storage.marks import FLAGS
from episodic.storage.store import Store

Key: TypeAlias = "str | Path"  # a top-level field's name, or the path of a nested leaf
FlatBatch: TypeAlias = "dict[Key, Any]"  # arrays, or Raggeds
Reader: TypeAlias = Callable[[Index], FlatBatch]  # from the anchors' rows [B]


class Leaf(NamedTuple):
    """One array of a batch."""

    key: Key
    column: Column
    length: int  # the rows that are read for each anchor


class View(Settings):
    """What is read around an anchor. `default_by` is the selection of a sampler that names none."""

    default_by: ClassVar[str]

    def eligibility(self, store: Store) -> Eligibility:
        """The rule for the anchors that it can serve."""
        raise NotImplementedError

    def leaves(self, store: Store) -> list[Leaf]:
        """The fields that it reads."""
        raise NotImplementedError

    def added_keys(self) -> list[str]:
        """The keys that it puts beside them."""
        return []

    def reader(self, store: Store, leaves: list[Leaf]) -> Reader:
        """A function that reads these leaves, and the added keys, at the rows of anchors."""
        raise NotImplementedError


def key_of(path: Path) -> Key:
    return str(path[0]) if len(path) == 1 else path


def path_of(key: Key) -> Path:
    return (key,) if isinstance(key, str) else key


def chosen_leaves(store: Store, fields: Any, length: int = 1, next_obs: bool = False) -> list[Leaf]:
    """The leaves that `fields` asks for: by default all that are stored, and maybe `next_obs`.

    Each has `length` rows, unless `fields` is a dict that gives it a length of its own.
    """
    offered: dict[Path, Column] = {
        path: columns.ObsColumn(store, path)
        if path in store.obs_paths
        else columns.StoredColumn(array, path)
        for path, array in store.columns.items()
    }
    offered |= {path: columns.FlagColumn(of_marks) for path, of_marks in FLAGS.items()}
    if store.finals and (next_obs if fields is None else names_next_obs(fields)):
        if nest.under(offered, "next_obs"):
            raise name_clash("next_obs")
        offered |= {("next_obs", *p[1:]): columns.NextObsColumn(store, p) for p in store.obs_paths}
    if fields is None:
        return [Leaf(key_of(path), column, length) for path, column in offered.items()]

    others: dict[Path, Column] = {
        **{path: columns.PerEpisodeColumn(store, path) for path in store.per_episode},
        ("timestep",): columns.TimestepColumn(store),
        ("step_id",): columns.IdColumn(store),
    }
    taken = {path[0] for path in offered}  # a field of every step hides others of its name
    offered |= {path: column for path, column in others.items() if path[0] not in taken}
    lengths = fields if isinstance(fields, Mapping) else dict.fromkeys(fields, length)
    chosen = {path: size for name, size in lengths.items() for path in nest.matching(offered, name)}
    return [Leaf(key_of(path), offered[path], size) for path, size in chosen.items()]


def names_next_obs(fields: Iterable[str]) -> bool:
    return any(name.split("/")[0] == "next_obs" for name in fields)


def name_clash(name: str) -> ValueError:
    return ValueError(
        f"the stored field {name!r} has the name of a key that the sampler adds; "
        "rename it, or pass fields= without it"
    )
