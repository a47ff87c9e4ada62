"""The files of a dataset. Their names come from the dataset, so none may lead out of its folder."""

from __future__ import annotations

import glob
import json
import os
import pathlib
import re
import string
from collections.abc import Collection, Iterable
from typing import Any

from episodic.formats.containers.arrow import require_content
from episodic.formats.errors import blaming

LARGEST_JSON = 1 << 28  # bytes
MOST_NESTING = 32
_LONGEST_TEMPLATE = 512
_NUMBER_FORMAT = re.compile(r"(0?1?[0-9])?d?")  # such as "03d", and at most 19 wide


class Folder:
    def __init__(self, path: pathlib.Path) -> None:
        self.path = path.resolve()
        # In Hugging Face's cache, snapshots/<commit>/ holds links to files in blobs/.
        caches = [parent.parent for parent in self.path.parents if parent.name == "snapshots"]
        homes = [self.path, *(cache / "blobs" for cache in caches)]
        homes += [cache.parent / "blobs" for cache in caches]  # shared by all its repositories
        self._homes = tuple(os.path.join(os.path.realpath(home), "") for home in homes)

    def has_any(self, template: str, camera: str) -> bool:
        """Whether there is a file for this camera, with any numbers in the template."""
        parts = string.Formatter().parse(template)
        fillers = {None: "", "video_key": glob.escape(camera)}
        pattern = "".join(glob.escape(text) + fillers.get(field, "*") for text, field, *_ in parts)
        _require_inside(pattern)
        return any(glob.iglob(pattern, root_dir=self.path))

    def file(self, name: str, advice: str = "download it") -> pathlib.Path:
        """The path of a regular file. `advice` is for when it is missing."""
        _require_inside(name)
        path = os.path.realpath(os.path.join(self.path, name))
        if not path.startswith(self._homes):
            raise ValueError(
                f"{name} is a link that leads out of the dataset's folder; copy the file into it"
            )
        if not os.path.isfile(path):
            raise ValueError(f"{name} is missing; {advice}")
        return pathlib.Path(path)

    def json(self, name: str) -> Any:
        text = self._text(name)
        with blaming(name):
            return _shallow(_parsed(text))

    def json_lines(self, name: str) -> list[Any]:
        lines = self._text(name).split("\n")
        with blaming(name):
            return [_parsed(line, number) for number, line in enumerate(lines) if line.strip()]

    def _text(self, name: str) -> str:
        path = self.file(name)
        with blaming(name):
            require_content(path)
            if path.stat().st_size > LARGEST_JSON:
                raise ValueError(f"it is larger than {LARGEST_JSON:,} bytes")
            return path.read_text("utf-8-sig")


def _require_inside(name: str) -> None:
    path = pathlib.PureWindowsPath(name)  # it takes both kinds of slash
    if path.anchor or ".." in path.parts:
        raise ValueError(f"it names the file {name!r}, which is outside its folder")


def _parsed(text: str, lines_before: int = 0) -> Any:
    try:
        return json.loads(text, parse_float=_number)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {lines_before + error.lineno} is not JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {MOST_NESTING} deep") from None


def _number(text: str) -> float:
    """Some writers put a point in whole numbers, such as a shape of [6.0]."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MOST_NESTING):
        level = [child for item in level for child in _children(item)]
    if level:
        raise ValueError(f"it is nested more than {MOST_NESTING} deep")
    return value


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def checked_template(name: str, template: Any, fields: Collection[str]) -> str:
    """A format string that is safe to fill with these fields.

    >>> checked_template("data_path", "{file_index:03d}.parquet", ["file_index"])
    '{file_index:03d}.parquet'
    """
    if not isinstance(template, str) or len(template) > _LONGEST_TEMPLATE:
        raise ValueError(f"{name} must be a path of at most {_LONGEST_TEMPLATE} characters")
    for _, field, number_format, conversion in string.Formatter().parse(template):
        if field is not None and (field not in fields or conversion):
            raise ValueError(f"{name} is {template!r}, but may only name {', '.join(fields)}")
        if not _NUMBER_FORMAT.fullmatch(number_format or ""):
            raise ValueError(f"{name} is {template!r}, but its numbers may be at most 19 wide")
    return template
