"""What a file's manifest says about its arrays before any is read: which are needed, and how."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from episodic.formats.native import classes
from episodic.formats.native.decoding import references
from episodic.primitives.nest import Path

_FLAGS = ("terminated", "truncated")


@dataclass
class Manifest:
    """Arrays and objects are named by their numbers, and a node is the JSON of one value."""

    version: int
    root: Any
    objects: list[dict[str, Any]]
    links: list[dict[str, Any]]  # the records of the files that it links to

    def state_of(self, number: int) -> dict[str, Any]:
        """The nodes of an object's state, by name."""
        state: dict[str, Any] = self.objects[number]["state"]
        return state

    def objects_of(self, tag: str) -> list[int]:
        return [number for number, entry in enumerate(self.objects) if entry["class"] == tag]

    def is_one_dataset(self) -> bool:
        return any(self.root == {"object": number} for number in self.objects_of(classes.DATASET))

    def arrays(self) -> set[int]:
        """Every array that the saved value needs."""
        return _numbers("array", [self.root, *self._states(self._objects_within([self.root]))])

    def mappable_arrays(self) -> set[int]:
        """The fields of datasets, without the flags, and what the objects in them call mappable.

        A buffer writes to all that it holds, so nothing in one is mapped.
        """
        needed = self._objects_within([self.root])
        datasets = needed.intersection(self.objects_of(classes.DATASET))
        inside = self._objects_within(self._states(datasets))
        inside -= self._objects_within(self._states(self.objects_of(classes.BUFFER)))
        nodes = []
        for number in inside - datasets - set(self.objects_of(classes.GENERATOR)):
            names = classes.class_of(self.objects[number]["class"]).mappable
            nodes += [self.state_of(number).get(name) for name in names]
        return _plain_arrays(nodes).union(*(self.field_arrays(n, "steps") for n in datasets))

    def field_arrays(self, number: int, name: str, without: Collection[str] = _FLAGS) -> list[int]:
        """The arrays in a source's "steps" or "final", but for some fields."""
        entries = self.state_of(number)[name]["dict"]
        return sorted(_plain_arrays(entries[field] for field in entries if field not in without))

    def keep_fields(self, wanted: Callable[[Iterable[Path]], list[Path]]) -> None:
        """Drop the fields of the file's one dataset that `wanted` leaves out."""
        state = self.state_of(self.root["object"])
        kept = set(wanted(_leaves(state["steps"])))
        for name in ("steps", "final"):
            state[name] = _pruned(state[name], kept) or {"dict": {}}

    def _states(self, numbers: Iterable[int]) -> list[Any]:
        return [{"dict": self.state_of(number)} for number in numbers]

    def _objects_within(self, nodes: list[Any]) -> set[int]:
        """The objects in these nodes, those in their states, and so on."""
        found: set[int] = set()
        while new := _numbers("object", nodes) - found:
            found |= new
            nodes = self._states(new)
        return found


def _numbers(kind: str, nodes: Iterable[Any]) -> set[int]:
    return {number for node in nodes for tag, number in references(node) if tag == kind}


def _plain_arrays(nodes: Iterable[Any]) -> set[int]:
    leaves = [leaf for node in nodes for leaf in _leaves(node).values()]
    return {leaf["array"] for leaf in leaves if isinstance(leaf, dict) and "array" in leaf}


def _children(node: Any) -> dict[Any, Any] | None:
    """The nodes in a dict, a tuple or a list, by key or place. None for any other node."""
    match node:
        case {"dict": children}:
            return dict(children)
        case {"tuple": children} | {"list": children}:
            return dict(enumerate(children))
    return None


def _leaves(node: Any, path: Path = ()) -> dict[Path, Any]:
    children = _children(node)
    if children is None:
        return {path: node}
    return {
        leaf_path: leaf
        for key, child in children.items()
        for leaf_path, leaf in _leaves(child, (*path, key)).items()
    }


def _pruned(node: Any, kept: set[Path], path: Path = ()) -> Any:
    """The node of a nest with only the leaves `kept`, or None if that leaves nothing."""
    children = _children(node)
    if children is None:
        return node if path in kept else None
    pruned = {key: _pruned(child, kept, (*path, key)) for key, child in children.items()}
    pruned = {key: child for key, child in pruned.items() if child is not None}
    if not pruned:
        return None
    return {"dict": pruned} if "dict" in node else {"tuple": list(pruned.values())}
