"""The actor that holds one part of a sharded buffer."""

from __future__ import annotations

import math
import os
import time
from typing import Any, NamedTuple, cast

import ray

from episodic.formats.loading import load
from episodic.formats.saving import save
from episodic.integrations.ray import drawing, ids
from episodic.integrations.ray.drawing import Draw, Request
from episodic.primitives import nest
from episodic.primitives.journal import Method, locked
from episodic.sampling.sampler import Sampler
from episodic.sources.buffer import Buffer
from episodic.sources.inbox.message import Message, WriterSettings
from episodic.sources.inbox.receiver import Receiver

_REPORT_SECONDS = 0.1  # between two reports of the steps added, which cost a call each


def _repeated_after_restart(method: Method) -> Method:
    """Set for the whole actor, this would make every call wait for a restart, even `draw`."""
    return cast(Method, ray.method(max_task_retries=-1)(method))


class ShardStatus(NamedTuple):
    steps: int  # stored now
    steps_added: int  # ever, without the lost ones
    steps_lost: int  # in all its restarts; each may miss the blocks of its last 0.1 s
    restarts: int


class ShardPlan(NamedTuple):
    """All that a shard is made from, at its first start and at each restart."""

    number: int
    num_shards: int
    num_writers: int  # of all shards; writer `i` feeds shard `i % num_shards`
    lane_capacity: int
    writer: WriterSettings
    frames: dict[str, Any]
    folder: str | None

    @property
    def own_writers(self) -> int:
        return len(range(self.number, self.num_writers, self.num_shards))

    @property
    def path(self) -> str | None:
        return self.folder and os.path.join(self.folder, f"shard-{self.number}.h5")

    def new_buffer(self) -> Buffer:
        lanes, spec = self.own_writers * self.writer.num_lanes, nest.unflatten(self.writer.specs)
        capacity = lanes * self.lane_capacity
        return Buffer(capacity, lanes, self.writer.autoreset, spec, frames=self.frames)

    def description(self) -> dict[str, str]:
        """What a checkpoint must have been made with."""
        specs = {
            nest.name_of(p): f"{t}{list(shape)}" for p, (shape, t) in self.writer.specs.items()
        }
        values = {
            "shards": self.num_shards,
            "writers": self.num_writers,
            "num_envs": self.writer.num_lanes,
            "capacity": self.lane_capacity * self.writer.num_lanes * self.num_writers,
            "autoreset": self.writer.autoreset,
            "spec": dict(sorted(specs.items())),
            "frames": dict(sorted(self.frames.items())),
        }
        return {name: repr(value) for name, value in values.items()}


class Shard:
    """Ray repeats a call that a death cut short, except `draw`, whose caller goes on without it.

    Each writer that takes a place gets a `turn`, and later turns are larger. It numbers its blocks
    from 1, so a shard knows a repeated block, and one that follows lost ones.
    """

    def __init__(self, plan: ShardPlan, coordinator_name: str) -> None:
        self._plan, self._coordinator = plan, ray.get_actor(coordinator_name)
        self._samplers: dict[str, Sampler] = {}
        self._latest_blocks = [([0, 0], 0)] * plan.own_writers  # each place's turn and number
        self._failure: Exception | None = None
        try:
            has_checkpoint = plan.path is not None and os.path.exists(plan.path)
            self._buffer = self._from_checkpoint() if has_checkpoint else plan.new_buffer()
            self._receiver = Receiver(self._buffer, plan.writer.num_lanes)
        except Exception as error:
            self._failure = error  # for every caller, since Ray would report it only as a death
            return
        self.journal = self._buffer.journal
        steps_added = self._buffer.store.steps_added
        call = self._coordinator.begin_incarnation.remote(plan.number, steps_added)
        self._history = ray.get(call)
        self._first_id = ids.first_id(plan.number, self._history.incarnation)
        self._turns_given, self._reported_at = 0, -math.inf

    def _require_started(self) -> None:
        if self._failure is not None:
            raise self._failure

    @_repeated_after_restart
    def status(self) -> ShardStatus:
        self._require_started()
        return self._status()

    def _status(self) -> ShardStatus:
        history, ring = self._history, self._buffer.store
        return ShardStatus(len(ring), ring.steps_added, history.steps_lost, history.restarts)

    # Writers

    @_repeated_after_restart
    def give_turn(self, place: int) -> list[int]:
        self._require_started()
        self._turns_given += 1
        turn = [self._history.incarnation, self._turns_given]
        self._truncate(place)
        self._latest_blocks[place] = (turn, 0)
        return turn

    @_repeated_after_restart
    def store(self, place: int, turn: list[int], number: int, message: Message | None) -> None:
        """Store a writer's block. With no block, check its turn, and report the steps at once."""
        self._require_started()
        latest_turn, latest_number = self._latest_blocks[place]
        if turn < latest_turn:
            raise BrokenPipeError("this writer has a successor")
        if message is not None and (turn, number) > (latest_turn, latest_number):
            if (turn, number) != (latest_turn, latest_number + 1):
                self._truncate(place)
            self._append(place, message)
            self._latest_blocks[place] = (turn, number)
        if message is None or time.monotonic() > self._reported_at + _REPORT_SECONDS:
            self._report()

    @locked
    def _append(self, place: int, message: Message) -> None:
        self._receiver.append(place, message)

    @locked
    def _truncate(self, place: int) -> None:
        self._receiver.truncate(place)

    def _report(self) -> None:
        if self._history.steps_added != self._buffer.store.steps_added:
            self._history.steps_added = self._buffer.store.steps_added
            self._coordinator.report.remote(self._plan.number, self._history)
            self._reported_at = time.monotonic()

    # Samplers

    def draw(self, request: Request) -> tuple[ShardStatus, Draw]:
        self._require_started()
        if request.key not in self._samplers:
            self._samplers[request.key] = Sampler(self._buffer, *request.arguments)
        return self._status(), drawing.answer(self._samplers[request.key], request, self._first_id)

    # Checkpoints

    @_repeated_after_restart
    def save(self) -> None:
        self._require_started()
        assert self._plan.folder and self._plan.path
        os.makedirs(self._plan.folder, exist_ok=True)
        checkpoint = {
            "made_with": self._plan.description(),
            "buffer": self._buffer,
            "sampler_keys": list(self._samplers),
            "samplers": list(self._samplers.values()),
            "latest_blocks": [[*turn, number] for turn, number in self._latest_blocks],
        }
        save(self._plan.path, checkpoint)

    def _from_checkpoint(self) -> Buffer:
        path = self._plan.path
        assert path
        checkpoint = load(path)
        if not isinstance(checkpoint, dict) or "made_with" not in checkpoint:
            raise ValueError(f"{path} is not a shard's checkpoint; give checkpoint= another folder")
        for name, value in self._plan.description().items():
            if checkpoint["made_with"].get(name) != value:
                raise ValueError(
                    f"{path} was saved with {name}={checkpoint['made_with'].get(name)}, not "
                    f"{value}; resume with the same arguments, or give checkpoint= another folder"
                )
        self._samplers = dict(zip(checkpoint["sampler_keys"], checkpoint["samplers"]))
        self._latest_blocks = [(list(each[:2]), each[2]) for each in checkpoint["latest_blocks"]]
        buffer: Buffer = checkpoint["buffer"]
        return buffer
