"""How a writer's blocks reach its shard."""

from __future__ import annotations

from typing import Any

from episodic.integrations.ray.calls import Deadline
from episodic.primitives.journal import Write, calling
from episodic.sources.inbox.message import Message
from episodic.sources.inbox.writer import Writer


class ShardChannel:
    """A writer's `Channel`. `limiter` is the coordinator, if blocks need its permission.

    One block is under way at a time, since Ray may repeat calls in another order after a restart.
    It takes its turn at its first use. So a Ray actor that is restarted with the writer that it
    was first given is that writer's successor.
    """

    def __init__(self, shard: Any, place: int, limiter: Any, timeout: float | None) -> None:
        self._shard, self._place, self._limiter, self._timeout = shard, place, limiter, timeout
        self._turn: list[int] = []
        self._blocks_sent = 0
        self._unanswered: Any = None  # the latest call, until its answer is seen

    def open(self, writer: Writer) -> None:
        self._turn = self.take_turn()

    def take_turn(self) -> list[int]:
        """End the open episodes of the writer that had this place, and refuse its blocks."""
        call = self._shard.give_turn.remote(self._place)
        turn: list[int] = Deadline(self._timeout).result(call, "the writer's shard")
        return turn

    def sending(self, message: Message) -> list[Write]:
        deadline = Deadline(self._timeout)
        self._wait_for_answer(deadline)
        if self._limiter is not None and message.num_steps:
            what = "the learners to sample, as samples_per_insert demands"
            deadline.permission(self._limiter.insert, message.num_steps, what=what)
        return [calling(self._send, self._blocks_sent + 1, message)]

    def _send(self, number: int, message: Message | None) -> None:
        """This can be repeated, since the shard stores each number once."""
        self._unanswered = self._shard.store.remote(self._place, self._turn, number, message)
        self._blocks_sent = number

    def flush(self) -> None:
        deadline = Deadline(self._timeout)
        self._wait_for_answer(deadline)
        self._send(self._blocks_sent, None)
        self._wait_for_answer(deadline)

    def close(self) -> None:
        if self._unanswered is not None:
            self.flush()

    def _wait_for_answer(self, deadline: Deadline) -> None:
        """A call that has failed raises again each time, so no later block is sent after it."""
        if self._unanswered is not None:
            deadline.result(self._unanswered, "the writer's shard to store a block")
            self._unanswered = None
