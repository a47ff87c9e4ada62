"""LeRobot's datasets: v2.0, v2.1 and v3.0 are read, and v3.0 is written.

`info` and `catalog` read `meta/`. `rows` reads the Parquet files into `columns`, and `videos`
finds each row's frames. `writer` writes what `plan` lays out, with `cameras` and `stats`.
"""

from __future__ import annotations

import pathlib
from typing import Any

from episodic.formats import writing
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions, Progress
from episodic.formats.record import Format
from episodic.sources.episodes import Episodes


def _resembles(evidence: Evidence) -> bool:
    has_rows = evidence.is_folder and (evidence.path / "data/chunk-000").is_dir()
    return has_rows or evidence.has_file("meta/info.json")


def _doubt(evidence: Evidence) -> str | None:
    if evidence.has_file("meta/info.json"):
        return None
    return "If it is LeRobot's, meta/info.json is missing; download all of meta/."


# The modules are imported when they are used, so that `import episodic` stays quick.


def _read(evidence: Evidence, options: LoadOptions, split: Any = None) -> Episodes:
    from episodic.formats.layouts.lerobot.reader import read

    return read(evidence, options, split)


def _write(
    path: pathlib.Path,
    data: Episodes,
    progress: Progress,
    lossy: bool,
    fps: float | None = None,
    video: str | None = None,
) -> None:
    from episodic.formats.layouts.lerobot.plan import Plan
    from episodic.formats.layouts.lerobot.writer import write

    plan = Plan(data, fps, video)
    writing.accept_losses(plan.losses, "LeRobot", lossy)
    write(path, data, plan, progress)


FORMAT = Format(
    name="lerobot",
    resembles=_resembles,
    doubt=_doubt,
    read=_read,
    read_options=("split",),
    write=_write,
    write_options=("lossy", "fps", "video"),
    writes_folder=True,
)
