"""What each command does."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import shutil
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from episodic.cli import images, summary
from episodic.cli.findings import Finding, bad_frames, findings
from episodic.formats import atomic, loading, saving
from episodic.formats.errors import FormatError, printable
from episodic.formats.options import LoadOptions, Progress
from episodic.primitives.memory import memory_size
from episodic.sampling.sampler import Sampler
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes
from episodic.storage.frames.settings import Frames

_FORMAT_OPTIONS = ("keys", "split", "max_episode_steps", "mask", "last_row", "folder")


def info(arguments: Namespace) -> int:
    """Show the fields, counts, lengths and returns, and how episodes end."""
    data, options = _load(arguments)
    facts = summary.facts(data, options.format_read)
    facts["findings"] = [finding._asdict() for finding in findings(data, options)]
    _show(
        json.dumps(facts, indent=2).splitlines()
        if arguments.json
        else summary.lines(arguments.file, facts)
    )
    return 0


def check(arguments: Namespace) -> int:
    """Look for faults in the data, and say what to do about each. Exits with 1 if there is one."""
    try:
        data, options = _load(arguments)
    except FormatError as error:  # a checksum names only an array, so look for the frame
        data, _ = _load(arguments, verify=False)
        if not (found := bad_frames(data)):
            raise
        found.append(Finding("damaged", "fault", str(error), "Copy or record that file again."))
    else:
        found = bad_frames(data) or findings(data, options)
    if arguments.json:
        _show(json.dumps([finding._asdict() for finding in found], indent=2).splitlines())
    elif found:
        _show(line for one in found for line in (f"{one.level}: {one.what}", f"  {one.advice}"))
    else:
        _show([f"no faults in {len(data):,} episodes"])
    return int(any(finding.level == "fault" for finding in found))


def convert(arguments: Namespace) -> int:
    """Write a dataset in another format. It need not fit in memory."""
    # Minari's writer makes the folders of a namespace itself.
    output = _output_path(arguments.output, arguments, needs_folder=arguments.to != "minari")
    if arguments.to == "episodic":
        saving.require_not_npz(output)
    codec = None if arguments.frames == "none" else arguments.frames
    if arguments.frames is None and (arguments.quality, arguments.stack_axis) != (None, None):
        raise ValueError("--quality and --stack-axis are for --frames")
    Frames(codec, quality=arguments.quality)  # so that a bad quality is refused before reading
    nearest_folder = next(folder for folder in output.resolve().parents if folder.is_dir())
    data, _ = _load(arguments, scratch=nearest_folder)
    if arguments.frames is not None:
        settings = images.frame_settings(data, codec, arguments.quality, arguments.stack_axis)
        with _progress("encoding", " frames") as progress:
            data = data.with_frames(settings, progress=progress, folder=nearest_folder)
    with _progress("writing") as progress:
        saving.save(
            output,
            data,
            arguments.to,
            lossy=arguments.lossy,
            link=arguments.link,
            fps=arguments.fps,
            video=arguments.video,
            progress=progress,
        )
    _show([f"wrote {len(data):,} episodes, {data.num_steps:,} steps, to {output}"])
    return 0


def plot(arguments: Namespace) -> int:
    """Draw the returns, the lengths and one episode, with a strip of its frames."""
    from episodic.cli.figure import figure

    name = pathlib.Path(arguments.file).resolve()
    output = _output_path(arguments.output or f"{name.stem}.png", arguments)
    drawn = figure(_load(arguments)[0], arguments.episode, name.name)
    with atomic.replacing(output) as new, atomic.drafting(new) as draft:
        drawn.savefig(draft.file, format=output.suffix[1:] or "png")
    _show([f"wrote {output}"])
    return 0


def _show(lines: Any) -> None:
    for line in lines:
        print(printable(line))


def _output_path(path: str, arguments: Namespace, needs_folder: bool = True) -> pathlib.Path:
    output = pathlib.Path(path)
    if os.path.lexists(output) and not arguments.force:
        raise FileExistsError(f"{output} exists; pass --force to replace it")
    if needs_folder and not output.resolve().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent} to write in")
    return output


def _load(
    arguments: Namespace, scratch: pathlib.Path | None = None, verify: bool = True
) -> tuple[Episodes, LoadOptions]:
    """Our own format is mapped. With `scratch`, other formats' large arrays are kept on disk."""
    given = {name: getattr(arguments, name) for name in _FORMAT_OPTIONS}
    if scratch is None and _size_on_disk(pathlib.Path(arguments.file)) > memory_size() / 4:
        scratch = pathlib.Path(tempfile.gettempdir())
    with _progress("reading") as progress:
        options = LoadOptions(
            fields=arguments.fields,
            episodes=arguments.episodes,
            format=arguments.format,
            progress=progress,
        )
        if scratch is not None:  # the arrays are there twice: once read, and once written
            options.scratch, options.max_bytes = str(scratch), shutil.disk_usage(scratch).free / 2
        if arguments.max_bytes is not None:
            options.max_bytes = arguments.max_bytes
        saved = loading.read(arguments.file, options, given, {"mmap": "datasets", "verify": verify})
    return _episodes_in(saved, arguments.key), options


def _size_on_disk(path: pathlib.Path) -> int:
    """Of a file, or of what is near the top of a folder."""
    paths = [path, *path.glob("*"), *path.glob("data/*")]
    return sum(each.stat().st_size for each in paths if each.is_file())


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
def _progress(label: str, unit: str = "B") -> Iterator[Progress | None]:
    """A bar for work that takes over a second, on a terminal, with the `progress` extra."""
    try:
        from tqdm import tqdm
    except ModuleNotFoundError:
        yield None
        return
    lock = threading.Lock()
    with tqdm(
        desc=label,
        unit=unit,
        unit_scale=True,
        delay=1,
        leave=False,
        disable=not sys.stderr.isatty(),
    ) as bar:

        def advance(done: int, total: int) -> None:
            with lock:
                bar.total = total
                bar.update(done)

        yield advance
