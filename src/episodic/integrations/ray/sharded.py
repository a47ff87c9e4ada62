"""The handle of a sharded buffer: it makes the actors, and gives out writers and samplers."""

from __future__ import annotations

import collections
import dataclasses
import os
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from episodic.integrations.ray.calls import Deadline
from episodic.integrations.ray.channel import ShardChannel
from episodic.integrations.ray.cluster import Cluster
from episodic.integrations.ray.coordinator import Coordinator, RateLimit
from episodic.integrations.ray.ids import MOST_SHARDS
from episodic.integrations.ray.sampler import ShardedSampler
from episodic.integrations.ray.shard import Shard, ShardPlan, ShardStatus
from episodic.primitives.checks import real_number, whole_number
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Sampler
from episodic.sampling.views.base import View
from episodic.sampling.views.goals import Goals
from episodic.sources.buffer import Buffer
from episodic.sources.inbox.inbox import checked_index, checked_timeout
from episodic.sources.inbox.message import BlockLimits, WriterSettings, block_rows, complete_specs
from episodic.sources.inbox.writer import Writer
from episodic.storage.frames.settings import Frames

_DELAY = 1.0  # seconds; longer than an inbox's, since each block is a call and actors are many
_BLOCK_STEPS = 4096
_LIMITED_BLOCK_STEPS = 128  # the limiter is exact only to within a block
_BLOCK_BYTES = 1 << 22
_FRAMES_BLOCK_BYTES = 1 << 24  # before the frames are encoded
_TOLERANCE_STEPS = 64
_RESTARTING = {"num_cpus": 0, "max_restarts": -1}


class ShardedBuffer:
    """Keeps the latest `capacity // writers` steps of each writer, on `shards` Ray actors.

    `spec` must be complete. `num_envs` and `autoreset` describe one writer, and writer `i` feeds
    shard `i % shards`. Sampling begins at `min_steps`. With `samples_per_insert`, writers and
    learners wait for each other, to within `tolerance` samples. `checkpoint` is a folder that every
    node can reach; if it holds a checkpoint, this resumes. No call waits for more than `timeout`
    seconds, except this one and `save`. `shard_options` goes to the shards' `options`.

    The actors end with `close`, or with the process that made this. It can be passed to others.
    """

    def __init__(
        self,
        capacity: int,
        shards: int,
        writers: int,
        spec: Mapping[str, Any],
        num_envs: int | None = None,
        autoreset: Any = None,
        frames: Mapping[str, Frames] | None = None,
        samples_per_insert: float | None = None,
        min_steps: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        *,
        tolerance: float | None = None,
        block_steps: int | None = None,
        timeout: float | None = 60.0,
        shard_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.num_shards = whole_number("shards", shards)
        self.num_writers = whole_number("writers", writers)
        if self.num_shards > min(self.num_writers, MOST_SHARDS):
            raise ValueError(
                f"shards must be at most {MOST_SHARDS:,} and at most writers={writers}, not "
                f"{shards}, since each writer feeds one shard"
            )
        limit = _rate_limit(samples_per_insert, tolerance)
        min_steps, timeout = whole_number("min_steps", min_steps, 0), checked_timeout(timeout)
        lanes = 1 if num_envs is None else whole_number("num_envs", num_envs)
        self.capacity = whole_number("capacity", capacity, least=lanes * self.num_writers)
        example = Buffer(lanes, num_envs, autoreset, spec, frames=frames)  # checks these arguments
        specs, frames = complete_specs(example), example.feed.fields.frames
        limits = BlockLimits(
            _LIMITED_BLOCK_STEPS if limit else _BLOCK_STEPS,
            _FRAMES_BLOCK_BYTES if frames else _BLOCK_BYTES,
        )
        rows = block_rows(specs, lanes, block_steps, limits)
        self._writer = WriterSettings(
            specs, example.num_envs, example.autoreset, rows, _DELAY, frames
        )
        self._writer.new_buffer(1)  # checks that the frames fit their fields
        self._folder = (
            None if checkpoint is None else os.path.abspath(os.path.expanduser(checkpoint))
        )
        self._samplers: weakref.WeakSet[ShardedSampler] = weakref.WeakSet()
        self._sampler_counts: collections.Counter[str] = collections.Counter()
        if not ray.is_initialized():  # the first remote call would start it, with its defaults
            raise RuntimeError("Ray is not running; call ray.init(...) before ShardedBuffer(...)")

        lane_capacity = self.capacity // (lanes * self.num_writers)
        common = (self.num_shards, self.num_writers, lane_capacity, self._writer, frames)
        plans = [ShardPlan(number, *common, self._folder) for number in range(self.num_shards)]
        actors = _started(plans, limit, shard_options or {})
        self._cluster = Cluster(*actors, limit is not None, min_steps, timeout)
        try:
            steps = sum(each.steps_added for each in self._from_every_shard("status", None))
            ray.get(self._cluster.coordinator.expect.remote(max(min_steps - steps, 0)))
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        sizes = f"shards={self.num_shards}, writers={self.num_writers}"
        return f"ShardedBuffer({self.capacity}, {sizes})"

    def __len__(self) -> int:
        return sum(each.steps for each in self.status())

    def status(self) -> list[ShardStatus]:
        """Of each shard. A dead one is waited for."""
        return self._from_every_shard("status", self._cluster.timeout)

    def writer(self, index: int) -> Writer:
        """A new writer, as `Inbox.writer` gives. It succeeds any earlier one of this index."""
        place, shard = divmod(checked_index(index, self.num_writers), self.num_shards)
        cluster = self._cluster
        limiter = cluster.coordinator if cluster.is_limited else None
        channel = ShardChannel(cluster.shards[shard], place, limiter, cluster.timeout)
        channel.take_turn()
        return Writer(self._writer, channel)

    def sampler(
        self,
        view: View | Sequence[View | Goals],
        by: Any = None,
        completed_only: bool = False,
        seed: Any = None,
        *,
        prefetch: int = 16,
    ) -> ShardedSampler:
        """As `Sampler(buffer, ...)`. After a resume, it has the priorities of the sampler that was
        made with the same view and `by`; if there were several, they are matched in order."""
        views: list[Any] = list(view) if isinstance(view, list | tuple) else [view]
        if isinstance(by, Prioritized) and by.fresh_first:
            raise ValueError("shards have no common order of steps, so leave out fresh_first")
        if any(isinstance(part, Goals) and part.random for part in views):
            raise ValueError("a random goal would come from the anchor's shard alone; use random=0")
        checked = Sampler(Buffer(1), views, by, completed_only)
        arguments = (views, checked.by, checked.completed_only)
        prefetch = whole_number("prefetch", prefetch, least=0)
        sampler = ShardedSampler(self._cluster, self._key(*arguments), arguments, prefetch, seed)
        sampler.flush()  # the shards refuse a view that does not fit the fields
        self._samplers.add(sampler)
        return sampler

    def _key(self, views: list[Any], by: Any, completed_only: bool) -> str:
        if not isinstance(by, Prioritized):
            return repr((views, by, completed_only))
        key = repr((views, dataclasses.replace(by, beta=0), completed_only))
        self._sampler_counts[key] += 1
        return f"{key} {self._sampler_counts[key]}"

    def save(self, timeout: float | None = None) -> None:
        """Have each shard replace its checkpoint, with its priorities. It serves nothing else
        meanwhile. Steps that writers have not flushed are not in it."""
        if self._folder is None:
            raise ValueError("save needs a ShardedBuffer that was made with checkpoint=folder")
        for sampler in list(self._samplers):
            sampler.send_updates()
        self._from_every_shard("save", checked_timeout(timeout))

    def close(self) -> None:
        """End the actors, without saving. Writers and samplers then raise `BrokenPipeError`."""
        if ray.is_initialized():
            for actor in (self._cluster.coordinator, *self._cluster.shards):
                ray.kill(actor)

    def __enter__(self) -> ShardedBuffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_samplers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _samplers=weakref.WeakSet())

    def _from_every_shard(self, method: str, timeout: float | None) -> list[Any]:
        calls = [getattr(shard, method).remote() for shard in self._cluster.shards]
        deadline = Deadline(timeout)
        return [deadline.result(call, f"shard {number}") for number, call in enumerate(calls)]


def _rate_limit(samples_per_insert: Any, tolerance: Any) -> RateLimit | None:
    if samples_per_insert is None:
        if tolerance is not None:
            raise ValueError("tolerance is the rate limiter's; give samples_per_insert too")
        return None
    ratio = real_number("samples_per_insert", samples_per_insert)
    if not ratio:
        raise ValueError("samples_per_insert must be above 0, or None for no limit")
    tolerance = ratio * _TOLERANCE_STEPS if tolerance is None else tolerance
    return RateLimit(ratio, real_number("tolerance", tolerance))


def _started(
    plans: list[ShardPlan], limit: RateLimit | None, shard_options: Mapping[str, Any]
) -> tuple[list[Any], Any]:
    """The shards, and the coordinator. It lives beside its maker, with whom all die anyway."""
    node = ray.get_runtime_context().get_node_id()
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)
    # The shards get its name, since Ray warns about a handle among the arguments of a restart.
    name = f"episodic-coordinator-{uuid.uuid4().hex}"
    options = _RESTARTING | {"max_task_retries": -1, "max_concurrency": 1_000_000, "name": name}
    coordinator = ray.remote(Coordinator).options(scheduling_strategy=here, **options).remote(limit)
    ray.get(coordinator.ping.remote())
    options = _RESTARTING | {"scheduling_strategy": "SPREAD", **shard_options}
    make_shard = ray.remote(Shard).options(**options).remote
    return [make_shard(plan, name) for plan in plans], coordinator
