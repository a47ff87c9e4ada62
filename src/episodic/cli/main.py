"""Arguments, and errors as one line."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import episodic
from episodic.cli import commands
from episodic.formats import table
from episodic.formats.errors import printable
from episodic.formats.reading.leaving_out import LeftOutWarning


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}; see {self.prog} --help\n")


def _episodes(text: str) -> slice | list[int]:
    try:
        if ":" in text:
            return slice(*(int(part) if part else None for part in text.split(":", 2)))
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give 0:50 or 3,7, not {text!r}") from None


def _keys(text: str) -> dict[str, str | None]:
    """An empty name, as in `truncated=`, says that the file has no such key."""
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"give pairs such as action=acts, not {text!r}")
    return {ours: theirs or None for ours, _, theirs in pairs}


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="episodic", description="Look at, check and convert RL datasets.")
    parser.add_argument("--version", action="version", version=episodic.__version__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any) -> argparse.ArgumentParser:
        sub = choices.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        sub.add_argument("file", help="a dataset's file or folder")
        reading = sub.add_argument_group("reading")
        reading.add_argument(
            "--format", choices=table.READABLE, help="by default, told from the content"
        )
        reading.add_argument(
            "--fields",
            type=lambda text: text.split(","),
            help="only these, as in obs,action,infos/qpos",
        )
        reading.add_argument(
            "--episodes", type=_episodes, help="only these, as in 0:50 (which leaves out 50) or 3,7"
        )
        reading.add_argument(
            "--keys", type=_keys, help="steps: the file's names, as in action=acts,reward=rews"
        )
        reading.add_argument(
            "--split",
            help="D4RL: `timeouts` ends episodes only there; LeRobot, RLDS: the name of a split",
        )
        reading.add_argument(
            "--last-row", choices=["step", "final_obs"], help="RLDS: what an episode's last row is"
        )
        reading.add_argument(
            "--max-episode-steps", type=int, metavar="N", help="D4RL: also cut every N steps"
        )
        reading.add_argument("--mask", help="robomimic: only this mask's demonstrations")
        reading.add_argument(
            "--folder", help="our format: keep a saved buffer's fields in files here"
        )
        reading.add_argument("--key", help="our format: the entry of a saved dict to use")
        reading.add_argument(
            "--max-bytes", type=float, metavar="N", help="the largest declared size to accept"
        )
        return sub

    for run in (commands.info, commands.check):
        command(run).add_argument("--json", action="store_true", help="print JSON")
    convert, plot = command(commands.convert), command(commands.plot)
    convert.add_argument("output", help="the file, or for Minari and LeRobot the folder, to write")
    convert.add_argument(
        "--to", choices=table.WRITABLE, default="episodic", help="the format to write"
    )
    convert.add_argument(
        "--lossy", action="store_true", help="leave out what that format cannot hold"
    )
    convert.add_argument(
        "--link",
        action="store_true",
        help="our format: name the frames' files instead of copying them",
    )
    convert.add_argument(
        "--frames", choices=["none", "zstd", "png", "jpeg"], help="store images with this codec"
    )
    convert.add_argument("--quality", type=int, metavar="N", help="--frames jpeg: 1 to 100")
    convert.add_argument(
        "--stack-axis", type=int, metavar="N", help="--frames: images are stacks along this axis"
    )
    convert.add_argument("--fps", type=_number, help="LeRobot: the steps in a second")
    convert.add_argument(
        "--video", choices=["av1", "h264"], help="LeRobot: compress pictures, which changes them"
    )
    plot.add_argument("-o", "--output", help="a .png, .svg or .pdf; by default NAME.png, here")
    plot.add_argument("--episode", type=int, default=0, metavar="N", help="the episode to draw")
    for sub in (convert, plot):
        sub.add_argument("--force", action="store_true", help="replace an existing file")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """0 on success; 1 if `check` finds a fault; 2 on an error."""
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            if options.run in (commands.info, commands.check):  # they show it as a note
                warnings.simplefilter("ignore", LeftOutWarning)
            status: int = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, IndexError, ImportError, MemoryError, TypeError) as error:
        _complain(_with_flag_for_keys(str(error)) or type(error).__name__)
        return 2


def _with_flag_for_keys(message: str) -> str:
    """
    >>> _with_flag_for_keys('pass keys={"action": "acts"}')
    'pass keys={"action": "acts"} (--keys action=acts)'
    """

    def with_flag(call: re.Match[str]) -> str:
        pairs = re.findall(r'"(\w+)": (?:"([^"]*)"|None)', call[0])
        return f"{call[0]} (--keys {shlex.quote(','.join(map('='.join, pairs)))})"

    return re.sub(r"keys=\{[^{}]*\}", with_flag, message)


def _complain(message: str) -> None:
    print(f"episodic: {printable(message)}", file=sys.stderr)
