"""`features.json`, the tree that says what each key of a record holds. Its class names are only
ever compared with fixed strings."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodic.formats.containers import json_files
from episodic.primitives import nest
from episodic.primitives.arrays import INT
from episodic.primitives.nest import Path

DEEPEST = 32  # levels of the tree
_DEEPEST_JSON = 5 * DEEPEST  # each level of the tree takes several
MOST_AXES = 16
Shape = tuple[int | None, ...]  # None is a size that varies

_NUMBER_TYPES = ["bool", "float16", "float32", "float64"]
_NUMBER_TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TEXT_TYPES = ("string", "object", "str", "str_", "object_")
_KINDS_BY_CLASS = {  # older files name only the class
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Audio": "audio",
    "BBoxFeature": "boundingBox",
    "ClassLabel": "classLabel",
    "Image": "image",
    "Video": "video",
    "Text": "text",
}


@dataclass(frozen=True)
class Feature:
    """A leaf of the tree. An item is one tensor, text or picture of it.

    `encoding` is "none" (numbers as such), "text", "bytes", "zlib", "picture" or "unknown".
    `sequences` has the length of each sequence around the items, apart from `steps`.
    """

    path: Path
    sequences: Shape
    encoding: str = "unknown"
    shape: Shape = ()
    dtype: np.dtype[Any] = INT
    optional: bool = False
    in_steps: bool = False

    @property
    def key(self) -> str:
        return nest.name_of(self.path)


def read_features(path: pathlib.Path) -> list[Feature]:
    tree = json_files.read(path, _DEEPEST_JSON)
    features = list(_leaves(tree, (), (), 0))
    if len({feature.key for feature in features}) < len(features):
        raise ValueError("two of its features have the same key")
    steps = [each for each in features if each.path[:1] == ("steps",) and each.path[1:]]
    if not steps or not all(feature.sequences for feature in steps):
        raise ValueError("it has no sequence of `steps`, so this TensorFlow dataset is not RLDS")
    others = [feature for feature in features if feature.path[0] != "steps"]
    return [replace(each, sequences=each.sequences[1:], in_steps=True) for each in steps] + others


def _leaves(node: Any, path: Path, sequences: Shape, depth: int) -> Iterator[Feature]:
    if depth > DEEPEST:
        raise ValueError(f"its features are nested more than {DEEPEST} deep")
    kind, content = _kind_and_content(node)
    if kind == "featuresDict":
        for name, child in content.get("features", {}).items():
            yield from _leaves(child, (*path, name), sequences, depth + 1)
    elif kind == "sequence":
        length = _size(content.get("length"))
        yield from _leaves(content["feature"], path, (*sequences, length), depth + 1)
    else:
        yield _leaf(Feature(path, sequences), kind, content)


def _kind_and_content(node: Any) -> tuple[str | None, Any]:
    """Of a node in today's form, or in an older one, where the class gives the kind."""
    if "type" in node:
        class_name, content, is_plain = node["type"], node["content"], "proto_cls" not in node
    elif "jsonFeature" in node:
        class_name, content, is_plain = node["pythonClassName"], node["jsonFeature"]["json"], True
    else:
        kind = next((kind for kind in _KINDS_BY_CLASS.values() if kind in node), None)
        return kind, node.get(kind)
    kind = _KINDS_BY_CLASS.get(class_name.rpartition(".")[2])
    content = json.loads(content) if isinstance(content, str) else content
    return kind, {"features": content} if kind == "featuresDict" and is_plain else content


def _leaf(feature: Feature, kind: str | None, content: Any) -> Feature:
    if kind is None:
        return feature
    if kind == "text":
        return replace(feature, encoding="text")
    if kind == "classLabel":
        return replace(feature, encoding="none")
    if kind == "boundingBox":
        return replace(feature, encoding="none", shape=(4,), dtype=np.dtype(np.float32))
    shape, dtype = _shape(content.get("shape", [])), content.get("dtype", "uint8")
    encoding = content.get("encoding") or "none"
    feature = replace(feature, shape=shape, optional=content.get("optional") is True)
    if dtype in _TEXT_TYPES:
        return replace(feature, encoding="text")
    if dtype not in _NUMBER_TYPES or encoding not in ("none", "bytes", "zlib"):
        return feature
    feature = replace(feature, dtype=np.dtype(dtype))
    if kind == "video":
        feature = replace(feature, sequences=feature.sequences + shape[:1], shape=shape[1:])
    if kind == "audio" and content.get("lazyDecode"):
        return feature
    return replace(feature, encoding="picture" if kind in ("image", "video") else encoding)


def _shape(declared: Any) -> Shape:
    sizes = declared.get("dimensions", []) if isinstance(declared, dict) else declared
    if len(sizes) > MOST_AXES:
        raise ValueError(f"a feature has {len(sizes)} axes, and the most is {MOST_AXES}")
    return tuple(map(_size, sizes))


def _size(declared: Any) -> int | None:
    size = -1 if declared is None else int(declared)
    if not -1 <= size < 1 << 31:
        raise ValueError(f"a feature declares a size of {size}, and the most is 2**31 - 1")
    return None if size == -1 else size
