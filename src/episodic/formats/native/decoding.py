"""Turning the manifest back into a value. A *node* is the JSON that stands for one value."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from episodic.formats.native import frameworks
from episodic.primitives.ragged import Ragged
from episodic.primitives.state import generator_from
from episodic.storage.frames.rows import column_of

_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
}


def decode(
    node: Any,
    array_at: Callable[[int], Any],
    object_at: Callable[[int], Any],
    linked: Callable[[str, Any], Any],
) -> Any:
    """The value of a node, given the arrays and the objects by their numbers, and links by tag."""

    def value_of(child: Any) -> Any:
        return decode(child, array_at, object_at, linked)

    def values_of(children: dict[str, Any]) -> dict[str, Any]:
        return {key: value_of(child) for key, child in children.items()}

    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    match tag:
        case "array":
            return array_at(content)
        case "scalar":
            return array_at(content)[()]
        case "object":
            return object_at(content)
        case "link" | "link_bytes":
            return linked(tag, content | {"ranges": value_of(content["ranges"])})
        case "joined":
            return column_of([value_of(child) for child in content])
        case "bytes":
            return bytes.fromhex(content)
        case "list":
            return [value_of(child) for child in content]
        case "tuple":
            return tuple(value_of(child) for child in content)
        case "dict":
            return values_of(content)
        case "mapping":
            entries = {value_of(key): value_of(child) for key, child in content["items"]}
            mapping = _MAPPINGS[content["kind"]](entries)
            if "metadata" in content and content["kind"] == "ordered":
                mapping._metadata = value_of(content["metadata"])
            return mapping
        case "named_tuple":
            entries = values_of(content["entries"])
            return frameworks.to_named_tuple(content["module"], content["name"], entries)
        case "tensor":
            return frameworks.to_tensor(value_of(content["values"]), content)
        case "ragged":
            return Ragged(**values_of(content))
        case "generator":  # only in format 1
            return generator_from(values_of(content))
    raise ValueError(f"it holds an unknown kind of value, {tag!r}; upgrade episodic")


def references(node: Any) -> Iterator[tuple[str, int]]:
    """Each ("array", number) and ("object", number) in a node, but not those inside the objects.

    >>> list(references({"dict": {"array": {"list": [1, {"object": 0}]}}}))
    [('object', 0)]
    """
    if not isinstance(node, dict):
        return
    ((tag, content),) = node.items()
    match tag:
        case "array" | "scalar" | "object":
            yield ("object" if tag == "object" else "array"), content
            return
        case "link" | "link_bytes":
            children = [content["ranges"]]
        case "list" | "tuple" | "joined":
            children = content
        case "dict" | "ragged" | "generator":
            children = content.values()
        case "mapping":
            children = [
                content.get("metadata"),
                *(part for item in content["items"] for part in item),
            ]
        case "named_tuple":
            children = content["entries"].values()
        case "tensor":
            children = [content["values"]]
        case _:
            return
    for child in children:
        yield from references(child)
