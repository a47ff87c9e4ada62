"""All that `load`, `save` and the command line know about a format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from episodic.formats.evidence import Evidence


@dataclass(frozen=True, kw_only=True)
class Format:
    """One layout of a format. Several records may have the same name.

    - `resembles(evidence)`: whether the reader may be tried when `format=` names it. It is asked
      of every path, so it looks only at names and imports no extra.
    - `doubt(evidence)`: for a path that resembles it, None if all the evidence fits. Otherwise a
      sentence that says what does not, and which call would settle it. A layout that is in doubt
      is read only when it is named.
    - `read(evidence, options, **given)`: `options` is the `LoadOptions`, and `given` holds those of
      `read_options` that the caller passed. It honours `fields` and `episodes`, and raises
      `ValueError` for a bad file.
    - `write(path, value, progress, **given)`: likewise with `write_options`. One record of a name
      has it, at most.
    """

    name: str
    resembles: Callable[[Evidence], bool]
    doubt: Callable[[Evidence], str | None] = lambda evidence: None
    read: Callable[..., Any]
    read_options: tuple[str, ...] = ()
    write: Callable[..., None] | None = None
    write_options: tuple[str, ...] = ()
    writes_folder: bool = False
    writes_only_episodes: bool = True
