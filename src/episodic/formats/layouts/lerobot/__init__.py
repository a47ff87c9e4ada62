"""LeRobot's datasets: v2.0, v2.1 and v3.0 are read, and v3.0 is written.

`info` and `catalog` read `meta/`. `rows` reads the Parquet files into `columns`, and `videos`
finds each row's frames. `writer` writes what `plan` lays out, with `cameras` and `stats`.
"""

from __future__ import annotations

from typing import Any

from episodic.formats.evidence import Evidence
from episodic.formats.record import Format


def _resembles(evidence: Evidence) -> bool:
    return evidence.has_file("meta/info.json")


def _read(*arguments: Any, **given: Any) -> Any:
    from episodic.formats.layouts.lerobot.reader import read  # `import episodic` stays quick

    return read(*arguments, **given)


def _write(*arguments: Any, **given: Any) -> None:
    from episodic.formats.layouts.lerobot.writer import write

    write(*arguments, **given)


FORMAT = Format(
    name="lerobot",
    resembles=_resembles,
    read=_read,
    read_options=("split",),
    write=_write,
    write_options=("lossy", "fps", "video"),
    writes_folder=True,
)
