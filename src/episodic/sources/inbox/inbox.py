"""The learner's side: a mailbox for each writer, emptied into one buffer."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
import weakref
from typing import Any, NoReturn

from episodic.primitives.checks import real_number, whole_number
from episodic.primitives.journal import locked, setting
from episodic.sources.buffer import Buffer
from episodic.sources.inbox.mailbox import Mailbox, ReadingEnd, WritingEnd, pause
from episodic.sources.inbox.message import BlockLimits, WriterSettings, block_rows, complete_specs
from episodic.sources.inbox.receiver import Receiver
from episodic.sources.inbox.shared_files import Presence
from episodic.sources.inbox.writer import Writer

_DELAY = 0.1  # seconds
_BLOCK_LIMITS = BlockLimits(steps=512, bytes=1 << 21)  # a block costs as much as 200 adds


class Inbox:
    """Lets other processes on this machine feed a `Buffer`, whose `spec` must be complete.

    Each writer owns `num_envs / writers` of its environments, and sends blocks of at most
    `block_steps`. The buffer changes only on the learner's thread. `context` is a
    `multiprocessing` context or a start method's name; writers work under every one.

    >>> import episodic as ep
    >>> buffer = ep.Buffer(100, spec={"obs": ep.Spec((), float), "action": ep.Spec((), int)})
    >>> inbox = Inbox(buffer, writers=1)
    >>> with inbox.writer(0) as writer:
    ...     writer.start(0.0)
    ...     writer.add(1, 0.5, 10, False, True)
    >>> inbox.receive(), len(buffer)
    (1, 1)
    """

    def __init__(
        self, buffer: Buffer, writers: int, context: Any = None, *, block_steps: int | None = None
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"an Inbox feeds a Buffer, not {type(buffer).__name__}")
        if not hasattr(os, "lockf"):
            raise OSError("an Inbox needs Linux, macOS or another POSIX system")
        self.buffer, self.journal = buffer, buffer.journal
        self.num_writers = whole_number("writers", writers)
        lanes, left_over = divmod(buffer.num_envs or 1, self.num_writers)
        if left_over:
            raise ValueError(
                f"{writers} writers cannot share num_envs={buffer.num_envs} equally; make the "
                "buffer with a num_envs that is a multiple of the writers"
            )
        if context is None or isinstance(context, str):
            context = multiprocessing if context is None else multiprocessing.get_context(context)
        specs = complete_specs(buffer)
        is_single = buffer.num_envs is None or (lanes == 1 and buffer.autoreset == "disabled")
        rows = block_rows(specs, lanes, block_steps, _BLOCK_LIMITS)
        self._settings = WriterSettings(
            specs, None if is_single else lanes, buffer.autoreset, rows, _DELAY
        )
        self._presence = Presence(context)
        self._ends: dict[int, ReadingEnd] = {}  # by writer; replaced whole, for other threads
        self._latest_writer = -1  # whose block was received last
        self._thread = threading.get_ident()  # that called `receive` last
        self.steps_received = 0
        self._steps_asked, self._steps_returned = 0, 0
        self._attach()

    @locked
    def _attach(self) -> None:
        self._receiver = Receiver(self.buffer, self._settings.num_lanes)

    @property
    def block_steps(self) -> int:
        """The most steps in one block."""
        return self._settings.block_steps

    def __repr__(self) -> str:
        return f"Inbox({self.buffer!r}, writers={self.num_writers})"

    def writer(self, index: int, timeout: float | None = None) -> Writer:
        """A new writer, which waits at most `timeout` seconds for room in its mailbox.

        It succeeds any earlier one of this index, dead or alive. What that one had sent is
        received now, and its open episodes end as truncated.
        """
        self._require_open()
        index = checked_index(index, self.num_writers)
        timeout = checked_timeout(timeout)
        mailbox = Mailbox(self._settings)
        self._replace(index, ReadingEnd(mailbox))
        make_room = weakref.WeakMethod(self._receive_for_own_thread)
        end = WritingEnd(mailbox, self._presence.reading_end, timeout, make_room)
        return Writer(self._settings, end)

    def _receive_for_own_thread(self) -> bool:
        """A writer on the learner's own thread would wait for ever, so it is served at once."""
        is_own = self._thread == threading.get_ident() and not self._presence.is_closed
        return is_own and self._receive_next()

    @locked
    def _replace(self, index: int, successor: ReadingEnd) -> None:
        if index in self._ends:
            self._ends[index].dismiss_writer()
            self._receive_all(index, self._ends[index])
        ends = dict(sorted((self._ends | {index: successor}).items()))
        self._receiver.truncate(index, [setting(self, "_ends", ends)])

    def dead_writers(self) -> list[int]:
        """The indices of the writers whose processes have used them and then died."""
        return [index for index, end in self._ends.items() if end.writer_has_died()]

    def receive(self, steps: int | None = None, timeout: float | None = 60.0) -> int:
        """Store blocks, and return how many steps have been stored since the last return.

        Without `steps`, it takes all that has arrived, and never waits. With `steps`, it takes
        blocks from the writers in turn until the steps of all such calls have come, so a call may
        need none. It raises `TimeoutError` after `timeout` seconds, or at once if every writer has
        closed or died and there is nothing to return.
        """
        self._require_open()
        self._thread = threading.get_ident()
        if steps is None:
            before = self.steps_received
            self._receive_arrivals()
            self._steps_asked += self.steps_received - before
        else:
            self._receive_until(whole_number("steps", steps, least=0), checked_timeout(timeout))
        new = self.steps_received - self._steps_returned
        self._steps_returned += new
        return new

    @locked
    def _receive_arrivals(self) -> None:
        for index, end in self._ends.items():
            self._receive_all(index, end)

    def _receive_all(self, index: int, end: ReadingEnd) -> None:
        end.free_read_messages()
        written = end.written  # a fast writer must not keep us here
        while end.position < written:
            self._receive_one(index, end)

    def _receive_until(self, steps: int, timeout: float | None) -> None:
        goal, began = self._steps_asked + steps, time.monotonic()
        while self.steps_received < goal:
            if self._receive_next():
                continue
            if self._all_writers_are_gone() and not self._receive_next():
                if self.steps_received == self._steps_returned:
                    raise TimeoutError(
                        "no more steps can arrive, as every writer has closed or died; "
                        "inbox.writer(index) gives a successor"
                    )
                break
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout and self.steps_received < goal:
                raise TimeoutError(
                    f"{goal - self.steps_received} of {steps} steps did not arrive within "
                    f"{timeout:g} s; the dead writers are {self.dead_writers()}"
                )
            pause(waited)
            self._require_open()
        self._steps_asked = min(goal, self.steps_received)

    @locked
    def _receive_next(self) -> bool:
        """Store one block, from the next writer in turn that has one."""
        waiting = []
        for index, end in self._ends.items():
            end.free_read_messages()
            if end.position < end.written:
                waiting.append(index)
        if waiting:
            index = next((each for each in waiting if each > self._latest_writer), waiting[0])
            self._receive_one(index, self._ends[index])
        return bool(waiting)

    def _receive_one(self, index: int, end: ReadingEnd) -> None:
        message, moving_on = end.next_message()
        counting = setting(self, "steps_received", self.steps_received + message.num_steps)
        self._receiver.append(index, message, [*moving_on, counting])
        self._latest_writer = index
        end.free_read_messages()

    def _all_writers_are_gone(self) -> bool:
        ends = self._ends.values()
        return bool(ends) and all(end.writer_has_closed() or end.writer_has_died() for end in ends)

    def close(self) -> None:
        """Store what has arrived, and make every writer raise `BrokenPipeError`."""
        if not self._presence.is_closed:
            self._presence.close()
            self._receive_arrivals()
            self._ends = {}

    def __enter__(self) -> Inbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._presence.is_closed:
            raise ValueError(
                "this inbox is closed, or this is a fork of the process that made it; make the "
                "Inbox in the learner's process"
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Inbox stays in the learner's process; pass inbox.writer(index) to an actor, and "
            "save inbox.buffer"
        )


def checked_index(index: Any, num_writers: int) -> int:
    checked = whole_number("the writer's index", index, least=0)
    if checked >= num_writers:
        raise ValueError(f"the writer's index must be below writers={num_writers}, not {index}")
    return checked


def checked_timeout(timeout: Any) -> float | None:
    return None if timeout is None else real_number("timeout", timeout)
