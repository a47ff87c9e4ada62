"""Objects as JSON that points at arrays. Only the classes listed here are ever made from a file."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from episodic.metrics import Counter, EpisodeStats, Recent, RunningMeanVar
from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array
from episodic.primitives.ragged import Ragged
from episodic.primitives.state import Lanes, Saveable, generator_from, generator_state
from episodic.sampling.mix import Mix
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Sampler
from episodic.sampling.views.goals import Goals
from episodic.sampling.views.transitions import Transitions
from episodic.sampling.views.whole import WholeEpisodes
from episodic.sampling.views.windows import Windows
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes

_CLASSES: dict[str, type[Saveable]] = {
    kind.__name__: kind
    for kinds in (
        (Episodes, Buffer, Sampler, Mix, Prioritized, Windows, Transitions, WholeEpisodes, Goals),
        (EpisodeStats, Recent, Counter, RunningMeanVar),
    )
    for kind in kinds
}
ARRAY_KINDS = "biufcSU"


class Encoder:
    """Each object is encoded once, and stays locked until `guards` closes."""

    def __init__(self, guards: contextlib.ExitStack) -> None:
        self.arrays: list[Array | Lanes] = []
        self.descriptions: list[dict[str, Any]] = []
        self.objects: list[dict[str, Any]] = []
        self._numbers: dict[int, int] = {}
        self._guards = guards

    def manifest(self, value: Any) -> dict[str, Any]:
        return {
            "root": self._encode(value, ""),
            "objects": self.objects,
            "arrays": self.descriptions,
        }

    def _encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), name)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray | Lanes):
            return {"array": self._array(value, name)}
        if hasattr(value, "__dlpack__"):  # a JAX array or a PyTorch tensor; it loads as NumPy's
            on_host = value.cpu() if hasattr(value, "cpu") else value
            return {"array": self._array(as_array(name, on_host), name)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, list | tuple):
            items = [self._encode(item, f"{name}/{at}") for at, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if isinstance(value, Mapping):
            return {"dict": self._entries(value, name)}
        if isinstance(value, Ragged):
            return {
                "ragged": self._entries({"values": value.values, "offsets": value.offsets}, name)
            }
        if isinstance(value, np.random.Generator):
            return {"generator": self._entries(generator_state(value), name)}
        if _CLASSES.get(type(value).__name__) is not type(value):
            raise TypeError(
                f"{name or 'the value'} is a {type(value).__name__}, which cannot be saved; use "
                "episodic's objects, arrays, numbers, strings, and lists and dicts of them"
            )
        if id(value) not in self._numbers:
            self._guards.enter_context(value.guard())
            self.objects.append(
                {"class": type(value).__name__, "state": self._entries(value.state(), name)}
            )
            self._numbers[id(value)] = len(self.objects) - 1
        return {"object": self._numbers[id(value)]}

    def _entries(self, entries: Mapping[Any, Any], name: str) -> dict[str, Any]:
        for key in entries:
            if not isinstance(key, str):
                raise TypeError(
                    f"{name or 'the value'} has the key {key!r}; only strings can be saved as keys"
                )
        return {key: self._encode(item, f"{name}/{_escaped(key)}") for key, item in entries.items()}

    def _array(self, value: Array | Lanes, name: str) -> int:
        array = value.part if isinstance(value, Lanes) else value
        if array.dtype.kind not in ARRAY_KINDS:
            raise TypeError(f"{name} is an array of {array.dtype}, which cannot be saved")
        description = {
            "name": name or "/value",
            "dtype": array.dtype.str,
            "shape": list(array.shape),
        }
        self.descriptions.append(
            description | ({"rows": value.rows} if isinstance(value, Lanes) else {})
        )
        self.arrays.append(value)
        return len(self.arrays) - 1


def _escaped(key: str) -> str:
    return quote(key, safe=" ", errors="surrogatepass").replace(".", "%2E") or "%"


def decode(node: Any, array: Callable[[int], Any], objects: list[Any]) -> Any:
    """A value from its JSON, given the arrays and the objects that it may point at."""
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag in ("array", "scalar"):
        return array(content) if tag == "array" else array(content)[()]
    if tag in ("list", "tuple"):
        return (list if tag == "list" else tuple)(decode(item, array, objects) for item in content)
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag == "object":
        return objects[content]
    entries = {key: decode(item, array, objects) for key, item in content.items()}
    builders: dict[str, Callable[[Any], Any]] = {
        "dict": dict,
        "ragged": lambda parts: Ragged(**parts),
        "generator": generator_from,
    }
    return builders[tag](entries)


def build(name: str, state: dict[str, Any]) -> Saveable:
    if name not in _CLASSES:
        raise ValueError(f"it holds an unknown kind of object, {name!r}")
    made = object.__new__(_CLASSES[name])
    made.__setstate__(state)
    return made
