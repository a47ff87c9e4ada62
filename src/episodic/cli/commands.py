"""What each command does."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import shutil
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from episodic.cli import summary
from episodic.cli.findings import findings
from episodic.formats import atomic, detection, loading, saving
from episodic.formats.errors import printable
from episodic.formats.intake import Intake, Progress
from episodic.sampling.sampler import Sampler
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes


def info(options: Namespace) -> int:
    """Show the fields, counts, lengths and returns, and how episodes end."""
    data, intake = _load(options)
    facts = summary.facts(data, intake.format)
    facts["findings"] = [finding._asdict() for finding in findings(data, intake.unflagged_tail)]
    _show(
        json.dumps(facts, indent=2).splitlines()
        if options.json
        else summary.lines(options.file, facts)
    )
    return 0


def check(options: Namespace) -> int:
    """Look for faults in the data, and say what to do about each. Exits with 1 if there is one."""
    data, intake = _load(options)
    found = findings(data, intake.unflagged_tail)
    if options.json:
        _show(json.dumps([finding._asdict() for finding in found], indent=2).splitlines())
    elif found:
        _show(line for one in found for line in (f"{one.level}: {one.what}", f"  {one.advice}"))
    else:
        _show([f"no faults in {len(data):,} episodes"])
    return int(any(finding.level == "fault" for finding in found))


def convert(options: Namespace) -> int:
    """Write a dataset in another format. It need not fit in memory."""
    output = _free(options.output, options)
    data, _ = _load(options, scratch=output.resolve().parent)
    with _progress("writing") as progress:
        saving.save(output, data, options.to, lossy=options.lossy, progress=progress)
    _show([f"wrote {len(data):,} episodes, {data.num_steps:,} steps, to {output}"])
    return 0


def plot(options: Namespace) -> int:
    """Draw the returns, the lengths and one episode."""
    from episodic.cli.figure import figure

    name = pathlib.Path(options.file).resolve()
    output = _free(options.output or f"{name.stem}.png", options)
    drawn = figure(_load(options)[0], options.episode, name.name)
    with atomic.replacing(output) as new, atomic.drafting(new) as draft:
        drawn.savefig(draft.file, format=output.suffix[1:] or "png")
    _show([f"wrote {output}"])
    return 0


def _show(lines: Any) -> None:
    for line in lines:
        print(printable(line))


def _free(path: str, options: Namespace) -> pathlib.Path:
    output = pathlib.Path(path)
    if os.path.lexists(output) and not options.force:
        raise FileExistsError(f"{output} exists; pass --force to replace it")
    if not output.resolve().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent} to write in")
    return output


def _load(options: Namespace, scratch: pathlib.Path | None = None) -> tuple[Episodes, Intake]:
    """Our own format is mapped. With `scratch`, other formats' large arrays are kept on disk."""
    given = {name: getattr(options, name) for name in ("split", "max_episode_steps", "mask")}
    with _progress("reading") as progress:
        intake = Intake(options.fields, progress=progress)
        if detection.is_native(options.file):
            given |= {"mmap": True, "verify": True}
        elif scratch is not None:  # the arrays are there twice: once read, and once written
            intake.scratch, intake.max_bytes = str(scratch), shutil.disk_usage(scratch).free / 2
        if options.max_bytes is not None:
            intake.max_bytes = options.max_bytes
        saved = loading.read(options.file, options.format, intake, **given)
    return _episodes_in(saved, options.key), intake


def _episodes_in(saved: Any, key: str | None) -> Episodes:
    entries = saved if isinstance(saved, dict) else {key: saved}
    sources = {
        name: entry.source if isinstance(entry, Sampler) else entry
        for name, entry in entries.items()
    }
    sources = {
        name: source for name, source in sources.items() if isinstance(source, Episodes | Buffer)
    }
    chosen = {id(source): source for name, source in sources.items() if key in (None, name)}
    if len(chosen) != 1:
        raise ValueError(
            f"pass --key with one of {list(sources)}" if sources else "the file holds no episodes"
        )
    (source,) = chosen.values()
    return source.episodes(partial=True) if isinstance(source, Buffer) else source


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Progress | None]:
    """A bar for work that takes over a second, on a terminal, with the `progress` extra."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        yield None
        return
    lock = threading.Lock()
    with tqdm(
        desc=label, unit="B", unit_scale=True, delay=1, leave=False, disable=not sys.stderr.isatty()
    ) as bar:

        def advance(done: int, total: int) -> None:
            with lock:
                bar.total = total
                bar.update(done)

        yield advance
