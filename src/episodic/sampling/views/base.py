"""What every view has in common, and the meaning of `fields=`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Path
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.settings import Settings
from episodic.storage.marks import FLAGS
from episodic.storage.store import Store

Key: TypeAlias = "str | Path"  # a top-level field's name, or the path of a nested leaf
FlatBatch: TypeAlias = "dict[Key, Array]"
Reader: TypeAlias = Callable[[Index], FlatBatch]  # from the anchors' rows [B]


class View(Settings):
    default_by: ClassVar[str]

    def eligibility(self, store: Store) -> Eligibility:
        raise NotImplementedError

    def reader(self, store: Store) -> Reader:
        raise NotImplementedError

    def added_keys(self) -> list[str]:
        """The keys of a batch that are not stored fields."""
        return []


class Pick(NamedTuple):
    """One leaf of a batch."""

    key: Key
    kind: str  # "column", "flag", "next_obs", "timestep" or "step_id"
    path: Path  # in the store; for next_obs, that of the observation
    length: int | None  # its own number of rows in a window


def key_of(path: Path) -> Key:
    return str(path[0]) if len(path) == 1 else path


def field_of(key: Key) -> str:
    return key if isinstance(key, str) else str(key[0])


def picks(store: Store, fields: Any, next_obs: bool = False) -> list[Pick]:
    """The leaves that `fields` asks for: by default all that are stored, and maybe `next_obs`."""
    stored = {path: ("column", path) for path in store.columns} | {p: ("flag", p) for p in FLAGS}
    following = {("next_obs", *path[1:]): ("next_obs", path) for path in store.finals}
    if (
        following
        and nest.under(stored, "next_obs")
        and (next_obs if fields is None else names_next_obs(fields))
    ):
        raise name_clash("next_obs")
    if fields is None:
        offered = stored | following if next_obs else stored
        return [Pick(key_of(at), kind, path, None) for at, (kind, path) in offered.items()]
    counters: dict[Path, tuple[str, Path]] = {
        (name,): (name, ()) for name in ("timestep", "step_id")
    }
    offered = (
        stored | following | {p: c for p, c in counters.items() if not nest.under(stored, c[0])}
    )
    lengths = fields if isinstance(fields, Mapping) else dict.fromkeys(fields)
    chosen = {
        path: length for name, length in lengths.items() for path in nest.matching(offered, name)
    }
    return [Pick(key_of(at), offered[at][0], offered[at][1], size) for at, size in chosen.items()]


def names_next_obs(fields: Iterable[str]) -> bool:
    return any(name.split("/")[0] == "next_obs" for name in fields)


def name_clash(name: str) -> ValueError:
    return ValueError(
        f"the stored field {name!r} has the name of a key that the sampler adds; "
        "rename it, or pass fields= without it"
    )
