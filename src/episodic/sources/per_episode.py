"""Values that belong to whole episodes, such as a task's text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array
from episodic.primitives.nest import Nest, Path
from episodic.sources.episode_checks import frozen

READ_ONLY = "per_episode is read-only; use data = data.with_per_episode(name=values)"


def checked(per_episode: Mapping[str, Nest], count: int) -> dict[Path, Array]:
    """The leaves, as read-only arrays of `count` rows."""
    if not isinstance(per_episode, Mapping):
        raise ValueError("per_episode must be a dict of names, each with a row for each episode")
    columns = {}
    for path, leaf in nest.flatten(per_episode).items():
        if getattr(getattr(leaf, "dtype", None), "hasobject", False):
            leaf = leaf.tolist()  # text, as pandas and h5py hold it
        array = as_array(nest.name_of(path), leaf)
        if array.shape[:1] != (count,):
            raise ValueError(
                f"per_episode must have one row for each of {count} episodes, "
                f"but {nest.name_of(path)} has shape {array.shape}"
            )
        columns[path] = frozen(array)
    return columns


class ReadOnlyDict(dict[str, Nest]):
    """A dict that refuses changes, which would otherwise be lost. Its copies are plain dicts."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(READ_ONLY)

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def read_only_nest(value: Nest) -> Nest:
    if isinstance(value, dict):
        return ReadOnlyDict({key: read_only_nest(child) for key, child in value.items()})
    return tuple(map(read_only_nest, value)) if isinstance(value, tuple) else value
