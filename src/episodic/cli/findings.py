"""Signs that a dataset is not what it seems."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from episodic.cli.images import frame_errors
from episodic.cli.motion import Motion
from episodic.formats.options import LoadOptions
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, has_false, pieces
from episodic.sources.episodes import Episodes

# These record each episode by itself, so a leap is far more often a contact than a reset.
_ROBOT_FORMATS = ("lerobot", "rlds", "zarr", "aloha", "maniskill")


class Finding(NamedTuple):
    kind: str
    level: str  # a "fault" misleads a learner; a "note" is handled rightly, but worth knowing
    what: str
    advice: str


def findings(data: Episodes, options: LoadOptions) -> list[Finding]:
    """`options` are those that `data` was loaded with, and hold what its reader noticed."""
    found = list(_non_finite(data))
    motion = Motion(data)
    found += _repeated_terminals(data, motion, options.split_flags)
    found += _jumps(data, motion, options)
    found += [Finding(note.kind, "note", note.what, note.advice) for note in options.notes]
    if unknown := np.count_nonzero(~data.final_obs_known) * ("obs" in data):
        what = f"the final observation is unknown in {unknown:,} of {len(data):,} episodes"
        advice = (
            "Nothing is needed: views that read next_obs skip the last step of a truncated one."
        )
        found.append(Finding("unknown_final_obs", "note", what, advice))
    return found


def bad_frames(data: Episodes) -> list[Finding]:
    advice = "Copy or record its file again, or leave out that episode with episodes=."
    return [Finding("bad_frame", "fault", str(error), advice) for error in frame_errors(data)]


def _where(data: Episodes, row: int) -> str:
    episode = data.offsets.searchsorted(row, "right") - 1
    return f"row {row:,} (episode {episode:,}, timestep {row - data.offsets[episode]:,})"


def _bad_rows(column: Array) -> Index:
    rows = [np.zeros(0, np.int64)]
    for part in pieces(column) if column.dtype.kind in "fc" else ():
        finite = np.isfinite(column[part])
        if has_false(finite):
            rows.append(np.flatnonzero(~finite.reshape(len(finite), -1).all(1)) + part.start)
    return np.concatenate(rows)


def _non_finite(data: Episodes) -> Iterator[Finding]:
    columns, offsets, finals, _ = data.parts
    for path, column in columns.items():
        rows = _bad_rows(column)
        if finals and path in finals:
            rows = np.union1d(rows, offsets[1:][_bad_rows(finals[path])] - 1)
        if len(rows):
            what = (
                f"{nest.name_of(path)} is NaN or infinite at {len(rows):,} steps, first at "
                f"{_where(data, rows[0])}"
            )
            yield Finding(
                "non_finite",
                "fault",
                what,
                "Leave out those episodes with data[mask], or the field with fields=.",
            )


def _repeated_terminals(
    data: Episodes, motion: Motion, split_flags: tuple[str, ...] | None
) -> Iterator[Finding]:
    """One-step terminated episodes that follow a terminated one, from where that one stopped."""
    last = data.offsets[1:] - 1
    terminated = data.parts.columns["terminated",][last]
    repeats = terminated[:-1] & terminated[1:] & (data.lengths[1:] == 1)
    repeats &= ~motion.leaps[last[:-1]]
    if not (motion.is_measured and repeats.any()):
        return
    what = (
        f"terminals repeat with no reset: {repeats.sum():,} of {len(data):,} episodes are one "
        "step that carries on from a terminal"
    )
    if split_flags is not None and "truncated" in split_flags:
        advice = (
            'Load with split="timeouts" (--split timeouts), which keeps them as flags on steps.'
        )
    elif split_flags is not None and (steps := _steps_between_resets(motion)):
        advice = (
            f'Load with split="timeouts", max_episode_steps={steps} (--split timeouts '
            f"--max-episode-steps {steps}), which keeps them as flags on steps. The file has no "
            f"timeouts, and its observations run on for {steps:,} steps at a time."
        )
    else:
        advice = f"To keep them as flags on steps, {_how_to_cut(split_flags)}"
    yield Finding("repeated_terminals", "fault", what, advice)


def _steps_between_resets(motion: Motion) -> int | None:
    """The one length that cuts at every leap, if there is one."""
    resets = np.flatnonzero(motion.leaps) + 1
    if not len(resets):
        return len(motion.leaps)
    return None if (resets % resets[0]).any() else int(resets[0])


def _how_to_cut(split_flags: tuple[str, ...] | None) -> str:
    if split_flags is None:
        return "cut the steps again at the true ends, as this format fixes where episodes end."
    return "load with split= a boolean array of the true ends."


def _jumps(data: Episodes, motion: Motion, options: LoadOptions) -> Iterator[Finding]:
    rows = np.flatnonzero(motion.leaps & motion.inside)
    if len(rows):
        what = (
            f"the observation jumps inside an episode in {len(rows):,} place(s), first after "
            f"{_where(data, rows[0])}"
        )
        advice = (
            f"If those are resets, the flags are out of step: {_how_to_cut(options.split_flags)}"
        )
        level = "note" if options.format_read in _ROBOT_FORMATS else "fault"
        yield Finding("observation_jump", level, what, advice)
