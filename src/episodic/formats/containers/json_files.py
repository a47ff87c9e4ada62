"""JSON from other people's files, within limits on its size and its nesting."""

from __future__ import annotations

import json
import os
import pathlib
from collections.abc import Iterable
from typing import Any

from episodic.formats.containers import folders

LARGEST = 1 << 28  # bytes
DEEPEST = 32  # lists and objects inside one another


def read(path: pathlib.Path, deepest: int = DEEPEST) -> Any:
    return parsed(content_of(path), deepest)


def content_of(path: pathlib.Path) -> bytes:
    with folders.opened(path) as file:
        if os.fstat(file.fileno()).st_size > LARGEST:
            raise ValueError(f"it is larger than {LARGEST:,} bytes")
        return file.read()


def parsed(content: bytes, deepest: int = DEEPEST, lines_before: int = 0) -> Any:
    """`content` may be one line of a file, with `lines_before` others before it."""
    too_deep = f"it is nested more than {deepest} deep"
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {lines_before + error.lineno} is not JSON ({error.msg}); if the file was cut "
            "short, download or copy it again"
        ) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    if content.count(b"[") + content.count(b"{") >= deepest and _is_deeper(value, deepest):
        raise ValueError(too_deep)
    return value


def _is_deeper(value: Any, deepest: int) -> bool:
    level = [value]
    for _ in range(deepest):
        level = [child for item in level for child in _children(item)]
    return bool(level)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()
