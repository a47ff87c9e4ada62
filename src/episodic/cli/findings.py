"""Signs that a dataset is not what it seems."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from episodic.formats.options import Note
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, has_false, pieces, row_bytes
from episodic.sources.episodes import Episodes

_SAMPLE_BYTES = 1 << 24
_JUMP = 8  # times the change that 99% of steps stay within


class Finding(NamedTuple):
    kind: str
    level: str  # a "fault" misleads a learner; a "note" is handled rightly, but worth knowing
    what: str
    advice: str


def findings(data: Episodes, notes: Iterable[Note] = ()) -> list[Finding]:
    found = list(_non_finite(data))
    motion = _Motion(data)
    found += _repeated_terminals(data, motion)
    found += _jumps(data, motion)
    found += [Finding(note.kind, "note", note.what, note.advice) for note in notes]
    if unknown := np.count_nonzero(~data.final_obs_known) * ("obs" in data):
        what = f"the final observation is unknown in {unknown:,} of {len(data):,} episodes"
        advice = (
            "Nothing is needed: views that read next_obs skip the last step of a truncated one."
        )
        found.append(Finding("unknown_final_obs", "note", what, advice))
    return found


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


class _Motion:
    """How far the coordinates of the observation move in an ordinary step.

    Only smooth coordinates are watched: those whose steps are small beside their spread. A reset
    moves them far, while speeds, contact forces and flags leap at any time.
    """

    def __init__(self, data: Episodes) -> None:
        obs = nest.under(data.parts.columns, "obs").values()
        self.columns = [c.reshape(len(c), -1) for c in obs if c.dtype.kind == "f" and c.size]
        self.inside = np.ones(data.num_steps, bool)  # whether the next row is in the same episode
        self.inside[data.offsets[1:] - 1] = False
        self.limits: list[Array] = []
        rows = np.flatnonzero(self.inside)
        for column in self.columns if len(rows) >= 32 else ():
            most = max(256, min(20_000, _SAMPLE_BYTES // row_bytes(column)))
            some = (
                rows
                if len(rows) <= most
                else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
            )
            with np.errstate(invalid="ignore", over="ignore"):
                here = np.nan_to_num(column[some].astype(np.float64), posinf=0, neginf=0)
                changes = np.sort(
                    np.abs(np.nan_to_num(column[some + 1], posinf=0, neginf=0) - here), 0
                )
                usual = changes[len(some) // 2]
                large = changes[min(len(some) * 99 // 100, len(some) - 3)]
                smooth = (usual > 0) & (large < here.std(0))
            self.limits.append(np.where(smooth, _JUMP * large, np.inf).astype(column.dtype))

    def leaps(self, count: int) -> Array:
        """Whether the next row [N] is far from each."""
        leaps = np.zeros(count, bool)
        for column, limit in zip(self.columns, self.limits):
            for part in pieces(column[1:], 1 << 19) if np.isfinite(limit).any() else ():
                with np.errstate(invalid="ignore", over="ignore"):
                    change = np.abs(column[1:][part] - column[part])
                    far = np.flatnonzero((change > limit) & (change < np.inf))
                leaps[far // column.shape[1] + part.start] = True
        return leaps


def _repeated_terminals(data: Episodes, motion: _Motion) -> Iterator[Finding]:
    """One-step terminated episodes that follow a terminated one, from where that one stopped."""
    last = data.offsets[1:] - 1
    terminated = data.parts.columns["terminated",][last]
    repeats = terminated[:-1] & terminated[1:] & (data.lengths[1:] == 1)
    if motion.limits and repeats.any():
        repeats &= ~motion.leaps(data.num_steps)[last[:-1]]
        if repeats.any():
            what = (
                f"terminals repeat with no reset: {repeats.sum():,} of {len(data):,} episodes are "
                "one step that carries on from a terminal"
            )
            advice = (
                'Load with split="timeouts" (--split timeouts), which keeps them as flags on steps.'
            )
            yield Finding("repeated_terminals", "fault", what, advice)


def _jumps(data: Episodes, motion: _Motion) -> Iterator[Finding]:
    rows = np.flatnonzero(motion.leaps(data.num_steps) & motion.inside)
    if len(rows):
        what = (
            f"the observation jumps inside an episode in {len(rows):,} place(s), first after "
            f"{_where(data, rows[0])}"
        )
        advice = (
            "If those are resets, the flags are out of step: load with split= a boolean array of "
            "the true ends."
        )
        yield Finding("observation_jump", "fault", what, advice)
