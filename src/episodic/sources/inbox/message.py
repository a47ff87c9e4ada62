"""What a writer and the buffer that it feeds agree on: the fields, and the form of a block."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from episodic.primitives import nest
from episodic.primitives.arrays import Index
from episodic.primitives.checks import whole_number
from episodic.primitives.nest import Path
from episodic.sources import schema
from episodic.sources.buffer import Buffer
from episodic.sources.schema import Spec
from episodic.storage.frames.settings import Frames

# The rows of `Message.parts`. They mean what they do in a `Block`.
LANES, LENGTHS, FIRST_TIMESTEPS, BEGINS, ENDS, TERMINATED, KNOWN = range(7)
PART_NUMBERS = 7

_LEAST_ROWS = 32  # since a block has a cost for each environment, as well as a fixed one


class BlockLimits(NamedTuple):
    """How large a block is, unless the user says."""

    steps: int
    bytes: int


class Message(NamedTuple):
    """One block on its way: P parts of episodes, with S steps in all, part after part."""

    parts: Index  # [PART_NUMBERS, P]; the lanes count from the writer's first
    values: Mapping[Path, Any]  # [S, ...]
    last_obs: Mapping[Path, Any]  # [P, ...]

    @property
    def num_steps(self) -> int:
        return len(next(iter(self.values.values())))


class WriterSettings(NamedTuple):
    specs: dict[Path, Spec]
    num_envs: int | None
    autoreset: str
    block_rows: int  # the most steps of one environment in a block
    delay: float  # the seconds after which the next add sends a block that is not full
    frames: dict[str, Frames] | None = None  # the fields that are encoded before they are sent

    @property
    def num_lanes(self) -> int:
        return self.num_envs or 1

    @property
    def block_steps(self) -> int:
        return self.block_rows * self.num_lanes

    def new_buffer(self, lane_capacity: int) -> Buffer:
        spec = nest.unflatten(self.specs)
        capacity = lane_capacity * self.num_lanes
        buffer = Buffer(capacity, self.num_envs, self.autoreset, spec, frames=self.frames)
        fix_fields(buffer)
        return buffer


def block_rows(
    specs: dict[Path, Spec], num_lanes: int, block_steps: int | None, limits: BlockLimits
) -> int:
    """The steps of each environment in a full block."""
    if block_steps is not None:
        return max(1, whole_number("block_steps", block_steps) // num_lanes)
    row_bytes = num_lanes * sum(map(value_bytes, specs.values()))
    return max(1, min(max(limits.steps // num_lanes, _LEAST_ROWS), limits.bytes // row_bytes))


def value_bytes(spec: Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def complete_specs(buffer: Buffer) -> dict[Path, Spec]:
    """The buffer's fields, if they are known without a first step."""
    specs = buffer.feed.fields.specs
    missing = [name for name in ("obs", "action") if not nest.under(specs, name)]
    if missing:
        raise ValueError(
            f"writers need a complete spec, and this one lacks {' and '.join(missing)}; pass "
            'spec={"obs": ..., "action": ...}, and every extra field, as spaces or ep.Specs'
        )
    return schema.completed_specs(specs, {"reward": 0.0}, ())


def fix_fields(buffer: Buffer) -> None:
    """Do what a first step does: give every field its column, and allow no others."""
    feed = buffer.feed
    if not feed.fields.is_complete:
        feed.before_writing()
        feed.adopt(feed.fields.allocated(complete_specs(buffer), True))
