"""The files of a LeRobot dataset, and the templates that name them."""

from __future__ import annotations

import glob
import pathlib
import re
import string
from collections.abc import Collection
from typing import Any

from episodic.formats.containers import folders, json_files
from episodic.formats.errors import blaming

_USUAL_NAMES = r"(file-|episode_)?\d+\.(parquet|mp4)|info\.json|(episodes|tasks)\.(jsonl|parquet)"
_LONGEST_TEMPLATE = 512
_NUMBER_FORMAT = re.compile(r"(0?1?[0-9])?d?")  # such as "03d", and at most 19 wide


class Folder(folders.Folder):
    def __init__(self, path: pathlib.Path) -> None:
        super().__init__(path, _USUAL_NAMES)

    def has_any(self, template: str, camera: str) -> bool:
        """Whether there is a file for this camera, with any numbers in the template."""
        parts = string.Formatter().parse(template)
        fillers = {None: "", "video_key": glob.escape(camera)}
        pattern = "".join(glob.escape(text) + fillers.get(field, "*") for text, field, *_ in parts)
        folders.require_inside(pattern)
        return any(glob.iglob(pattern, root_dir=self.path))

    def json(self, name: str) -> Any:
        path = self.file(name)
        with blaming(name):
            return _with_whole_numbers(json_files.read(path))

    def json_lines(self, name: str) -> list[Any]:
        path = self.file(name)
        with blaming(name):
            lines = enumerate(json_files.content_of(path).splitlines())
            return [json_files.parsed(line, lines_before=at) for at, line in lines if line.strip()]


def _with_whole_numbers(value: Any) -> Any:
    """Some writers put a point in whole numbers.

    >>> _with_whole_numbers({"shape": [6.0], "fps": 7.5})
    {'shape': [6], 'fps': 7.5}
    """
    if isinstance(value, dict):
        return {key: _with_whole_numbers(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(child) for child in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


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
