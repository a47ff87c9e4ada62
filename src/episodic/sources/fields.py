"""The fields of a buffer: what each must look like, and how its values reach its column."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index
from episodic.primitives.journal import Write
from episodic.primitives.nest import Path
from episodic.sources import schema, writers
from episodic.sources.schema import Spec
from episodic.sources.writers import StepWriters, Writer
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.settings import Frames
from episodic.storage.ring import Ring

if TYPE_CHECKING:
    from episodic.storage.frames.writer import FrameWriter


def checked_frames(frames: Any) -> dict[str, Frames]:
    given = {} if frames is None else frames
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(each, Frames) for name, each in given.items()
    ):
        raise ValueError(
            f'frames must be a dict such as {{"obs": ep.Frames("zstd")}}, not {frames!r}'
        )
    return dict(given)


class Fields:
    """The specs, the columns and the frame encoders of a buffer.

    A `Fields` never changes. The first observation and the first step each make a fuller one,
    which the ring adopts only once that call has passed its checks.
    """

    def __init__(self, ring: Ring, specs: dict[Path, Spec], frames: dict[str, Frames]) -> None:
        self.ring, self.specs, self.frames = ring, specs, frames
        self.is_complete = False  # whether a step has fixed the fields
        self.columns: dict[Path, Array] = {}
        self.encoders: dict[Path, FrameWriter] = {}  # for the columns that hold keys of frames
        self._writers: dict[tuple[int, ...], StepWriters] = {}
        self._chosen_specs: dict[tuple[str, ...], dict[Path, Spec]] = {}

    def fitting(self, values: Mapping[str, Any], lead: tuple[int, ...]) -> Fields:
        """These fields if they are complete; or else complete ones, as these values show them."""
        if self.is_complete:
            return self
        return self.allocated(schema.completed_specs(self.specs, values, lead), True)

    def allocated(self, specs: dict[Path, Spec], is_complete: bool) -> Fields:
        """With a column for each of `specs`, or until they are complete, for each observation."""
        fields = Fields(self.ring, specs, self.frames)
        fields.is_complete = is_complete
        wanted = specs if is_complete else nest.under(specs, "obs")
        encoders = self._encoders_for(specs, is_complete)
        self._require_room(specs, encoders)
        for path, (shape, dtype) in wanted.items():
            if path in encoders:
                fields.encoders[path], shape, dtype = encoders[path], encoders[path].key_shape, INT
            kept = self.columns.get(path)
            fields.columns[path] = self.ring.new_column(shape, dtype) if kept is None else kept
        return fields

    def _encoders_for(self, specs: dict[Path, Spec], is_complete: bool) -> dict[Path, FrameWriter]:
        if not self.frames:
            return {}
        import pathlib

        from episodic.storage.frames.writer import FrameWriter

        ring, encoders = self.ring, dict(self.encoders)
        folder = None if ring.folder is None else pathlib.Path(ring.folder)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        # Where one name is inside another, the longer one decides.
        for name in sorted(self.frames, key=len, reverse=True):
            is_due = is_complete or name.split("/")[0] == "obs"
            for path in nest.matching(specs, name) if is_due else ():
                if schema.has_rules(path):
                    raise ValueError(f"{name} is summed, so it cannot be stored as frames")
                if path not in encoders:
                    arguments = (*specs[path], ring.num_lanes, ring.capacity, folder)
                    encoders[path] = FrameWriter(self.frames[name], nest.name_of(path), *arguments)
        return encoders

    def _require_room(self, specs: dict[Path, Spec], encoders: dict[Path, FrameWriter]) -> None:
        sizes = {
            path: encoders[path].least_bytes_per_step
            + math.prod(encoders[path].key_shape) * INT.itemsize
            if path in encoders
            else math.prod(shape) * dtype.itemsize
            for path, (shape, dtype) in specs.items()
        }
        largest = nest.name_of(max(sizes, key=sizes.__getitem__, default=("obs",)))
        self.ring.require_room(
            sum(sizes.values()),
            f'lower the capacity; or compress images with frames={{"{largest}": ep.Frames("zstd")}}'
            ", with stack_axis= if they are stacks; or keep the fields on disk with folder=",
        )

    def install(self, also: Sequence[Write]) -> None:
        self.ring.install(self.columns, self.encoders, self.is_complete, also)

    # One step

    def writers(self, lead: tuple[int, ...]) -> StepWriters:
        """For values with this leading shape."""
        if lead not in self._writers:
            leaves = {path: self._writer(path, lead) for path in self.columns}
            self._writers[lead] = StepWriters.of(leaves)
        return self._writers[lead]

    def _writer(self, path: Path, lead: tuple[int, ...]) -> Writer:
        if path not in self.encoders:
            return writers.column_writer(path, self.columns[path], lead)
        keys, encoder, lanes_of = self.columns[path], self.encoders[path], self.ring.lanes_of_rows
        return writers.frame_writer(path, self.specs[path], keys, encoder, lanes_of, lead)

    # Many steps

    def conformed(
        self, leaves: Mapping[Path, Any], names: Any, lead: tuple[int, ...], where: str
    ) -> dict[Path, Any]:
        """The leaves of the top-level fields `names` (None for all), checked, and in their dtypes.
        Frames that are to be stored as frames stay encoded."""
        specs = self.specs if names is None else self._specs_of(tuple(names))
        if leaves.keys() != specs.keys():
            nest.require_same_paths(specs, leaves, where)
        checked = {}
        for path, spec in specs.items():
            leaf = leaves[path]
            is_array = type(leaf) is np.ndarray and not schema.has_rules(path)
            if (is_array or (path in self.encoders and isinstance(leaf, FrameColumn))) and (
                leaf.shape == lead + spec.shape and leaf.dtype == spec.dtype
            ):
                checked[path] = leaf
            else:
                checked[path] = schema.conformed(path, leaf, spec, lead)
        return checked

    def _specs_of(self, names: tuple[str, ...]) -> dict[Path, Spec]:
        if names not in self._chosen_specs:
            self._chosen_specs[names] = {p: spec for p, spec in self.specs.items() if p[0] in names}
        return self._chosen_specs[names]

    def encoded(self, values: Mapping[Path, Any], lanes: Index) -> dict[Path, Array]:
        """Checked rows [K, ...], each from one of `lanes` [K], as their columns hold them."""
        return {
            path: self.encoders[path].encode(np.asarray(rows), lanes)
            if path in self.encoders
            else rows
            for path, rows in values.items()
        }

    def encoded_episodes(
        self, steps: Mapping[Path, Any], lanes: Index, lengths: Index, *others: Mapping[Path, Any]
    ) -> list[dict[Path, Any]]:
        """`encoded` for the steps of episodes and for their other observations, such as the final
        ones. Frames that are encoded already keep what they share."""
        groups = [dict(group) for group in (steps, *others)]
        for path, encoder in self.encoders.items():
            holders = [group for group in groups if path in group]
            columns = [group[path] for group in holders]
            if all(isinstance(column, FrameColumn) for column in columns):
                keys = encoder.adopt_all(columns)
            else:
                owners = [lanes.repeat(lengths), lanes]
                keys = [
                    encoder.encode(np.asarray(column), owner)
                    for column, owner in zip(columns, owners)
                ]
            for group, adopted in zip(holders, keys):
                group[path] = adopted
        return groups

    def as_frames(self, *groups: Mapping[Path, Any]) -> list[dict[Path, Any]]:
        """The same arrays, with frame columns in place of keys. No frame is copied."""
        results = [dict(group) for group in groups]
        for path, encoder in self.encoders.items():
            holders = [group for group in results if path in group]
            for group, column in zip(holders, encoder.columns([each[path] for each in holders])):
                group[path] = column
        return results

    def before_writing(self) -> None:
        """Make sure that this process may write, and free the frames of evicted steps if due."""
        self.ring.before_writing()
        for path, encoder in self.encoders.items():
            if encoder.wants_collection:
                encoder.keep_only(self.ring.history.keys_in_use(path))

    @property
    def frame_bytes(self) -> int:
        return sum(encoder.nbytes for encoder in self.encoders.values())
