"""The id by which Minari lists a dataset, which must match where its folder lies."""

from __future__ import annotations

import os
import pathlib
import re

_NAME = re.compile(r"[-\w]+-v[0-9]+")
_NAMESPACE = re.compile(r"[-\w][-\w/]*[-\w]")
_NAMESPACE_FILE = "namespace_metadata.json"


def dataset_id(path: pathlib.Path) -> str:
    """The folder's name, after its namespace if it has one. An id that Minari cannot parse is
    refused, as one such folder stops it from listing any dataset."""
    namespace, name = "/".join(folder.name for folder in _namespaces(path)), _absolute(path).name
    if not _NAME.fullmatch(name):
        stem = re.sub(r"[^-\w]", "_", re.sub(r"-v[0-9]+$", "", name))
        raise ValueError(
            f"Minari needs a name that ends in a version, such as {stem}-v0, not {name!r}; it may "
            "hold letters, digits, - and _"
        )
    if namespace and (not _NAMESPACE.fullmatch(namespace) or "data" in namespace.split("/")):
        raise ValueError(
            f"Minari cannot have the namespace {namespace!r}; use two or more letters, digits, - "
            "and _, and no folder called data"
        )
    return f"{namespace}/{name}" if namespace else name


def create_namespaces(path: pathlib.Path) -> None:
    """Make the folders above a dataset as Minari would, if it lies among Minari's datasets."""
    for folder in _namespaces(path):
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _NAMESPACE_FILE).exists():
            (folder / _NAMESPACE_FILE).write_text("{}")


def _namespaces(path: pathlib.Path) -> list[pathlib.Path]:
    """The folders between Minari's own and the dataset, outermost first. Elsewhere, those just
    above it that Minari has marked as namespaces."""
    root = pathlib.Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    folders = list(_absolute(path).parents)
    for depth, folder in enumerate(folders):
        if folder.resolve() == root.resolve():
            return folders[:depth][::-1]
    marked = [(folder / _NAMESPACE_FILE).is_file() for folder in folders]
    return folders[: [*marked, False].index(False)][::-1]


def _absolute(path: pathlib.Path) -> pathlib.Path:
    """With no link followed, as Minari knows a dataset by the names that lead to it."""
    return pathlib.Path(os.path.abspath(path))
