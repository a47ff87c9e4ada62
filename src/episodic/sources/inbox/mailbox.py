"""A queue of messages in shared memory, from one writer to one inbox.

Neither side ever waits for a lock. Each number of the header is changed by one side only, and a
message is written in full before the header counts it, so a writer may die at any moment.
"""

from __future__ import annotations

import mmap
import multiprocessing.util
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array
from episodic.primitives.journal import Write, setting
from episodic.primitives.process import process_token
from episodic.sources.inbox.message import PART_NUMBERS, Message, WriterSettings, value_bytes
from episodic.sources.inbox.shared_files import SharedFile
from episodic.sources.inbox.writer import Writer
from episodic.sources.schema import Spec

# The header. Positions count bytes for ever, and the processes are named by `_this_process`.
_WRITTEN, _WRITER_PROCESS, _IS_CLOSED, _READ, _STEPS_READ, _INBOX_PROCESS, _IS_REPLACED = range(7)
_HEADER_BYTES = 64
_ALIGNMENT = 16  # of each array; before them, as many bytes hold the counts of parts and steps

MOST_BLOCKS = 4  # full ones that wait in a mailbox
_LONGEST_PAUSE = 0.01
_SECONDS_AT_EXIT = 5.0  # for which a process that did not close its writer waits for room


class Mailbox:
    """A message that begins near the end of the ring runs on into spare bytes, and so is whole."""

    def __init__(self, settings: WriterSettings, file: SharedFile | None = None) -> None:
        self.settings, self._obs_specs = settings, nest.under(settings.specs, "obs")
        steps = settings.block_steps
        largest = self.size_of(steps + settings.num_lanes, steps)
        self.capacity = 2 * largest
        size = _HEADER_BYTES + self.capacity + largest
        self.file = SharedFile.of_zeros(size) if file is None else file
        self._memory = mmap.mmap(self.file.descriptor, size)
        self.header = memoryview(self._memory)[:_HEADER_BYTES].cast("q")
        if file is None:
            self.header[_INBOX_PROCESS] = _this_process()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (self.settings, self.file)

    def size_of(self, parts: int, steps: int) -> int:
        arrays = self._arrays(parts, steps)
        return _ALIGNMENT + sum(_aligned(count * value_bytes(spec)) for count, spec in arrays)

    def counts_at(self, position: int) -> Array:
        """The numbers of parts and of steps of the message there."""
        return np.ndarray(2, INT, self._memory, _HEADER_BYTES + position % self.capacity)

    def message_at(self, position: int) -> tuple[Message, int]:
        """Views of the message there, and the position after it."""
        first = _HEADER_BYTES + position % self.capacity
        offset, views = first + _ALIGNMENT, []
        for count, (shape, dtype) in self._arrays(*self.counts_at(position).tolist()):
            views.append(np.ndarray((count, *shape), dtype, self._memory, offset))
            offset += _aligned(views[-1].nbytes)
        values = dict(zip(self.settings.specs, views[1:]))
        last_obs = dict(zip(self._obs_specs, views[1 + len(values) :]))
        return Message(views[0], values, last_obs), position + offset - first

    def _arrays(self, parts: int, steps: int) -> Iterator[tuple[int, Spec]]:
        """The length and the spec of each array of a message."""
        yield PART_NUMBERS, Spec((parts,), INT)
        yield from ((steps, spec) for spec in self.settings.specs.values())
        yield from ((parts, spec) for spec in self._obs_specs.values())

    def synchronize(self) -> None:
        """Call between a message and the header's number for it, in either order. Asking about the
        file's lock takes a lock in the kernel, so no processor reorders the two."""
        self.file.is_locked_elsewhere()


class ReadingEnd:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._header = mailbox, mailbox.header
        self.position, self._steps_read = 0, 0

    @property
    def written(self) -> int:
        """The position after the newest message."""
        return self._header[_WRITTEN]

    def next_message(self) -> tuple[Message, list[Write]]:
        """The message at `position`, and the writes that move past it."""
        self._mailbox.synchronize()
        message, after = self._mailbox.message_at(self.position)
        steps = self._steps_read + message.num_steps
        return message, [setting(self, "position", after), setting(self, "_steps_read", steps)]

    def free_read_messages(self) -> None:
        """This is no part of the commit, which may be repeated and would then read them again."""
        if self._header[_READ] != self.position:
            self._mailbox.synchronize()
            self._header[_STEPS_READ] = self._steps_read
            self._header[_READ] = self.position

    def dismiss_writer(self) -> None:
        self._header[_IS_REPLACED] = True
        self._mailbox.synchronize()

    def writer_has_closed(self) -> bool:
        return bool(self._header[_IS_CLOSED])

    def writer_has_died(self) -> bool:
        """Whether the process that used the writer has ended without closing it."""
        is_elsewhere = self._header[_WRITER_PROCESS] not in (0, _this_process())
        has_ended = is_elsewhere and not self._mailbox.file.is_locked_elsewhere()
        return has_ended and not self.writer_has_closed()


class WritingEnd:
    """A writer's `Channel`. `presence` hangs up when the inbox is gone. In the inbox's own
    process, `make_room` is its method to call while the mailbox is full."""

    def __init__(
        self,
        mailbox: Mailbox,
        presence: SharedFile,
        timeout: float | None,
        make_room: weakref.WeakMethod[Any] | None = None,
    ) -> None:
        self._mailbox, self._presence, self._timeout = mailbox, presence, timeout
        self._make_room = make_room
        self._steps_written, self._process = 0, 0
        self._at_exit: multiprocessing.util.Finalize | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WritingEnd, (self._mailbox, self._presence, self._timeout)

    def open(self, writer: Writer) -> None:
        header = self._mailbox.header
        if not self._process and not header[_WRITER_PROCESS] and self._mailbox.file.lock():
            self._process = header[_WRITER_PROCESS] = _this_process()
        self.flush()
        if self._process != header[_INBOX_PROCESS] and self._at_exit is None:
            self._at_exit = multiprocessing.util.Finalize(
                None, self._close_at_exit, (writer,), exitpriority=0
            )

    def sending(self, message: Message) -> list[Write]:
        mailbox, counts = self._mailbox, (message.parts.shape[1], message.num_steps)
        position, steps = mailbox.header[_WRITTEN], self._steps_written + message.num_steps
        self._wait_until_read(
            position + mailbox.size_of(*counts) - mailbox.capacity,
            steps - MOST_BLOCKS * mailbox.settings.block_steps,
        )
        mailbox.synchronize()
        mailbox.counts_at(position)[:] = counts
        place, after = mailbox.message_at(position)
        place.parts[...] = message.parts
        for targets, sources in (place.values, message.values), (place.last_obs, message.last_obs):
            for path, target in targets.items():
                target[...] = sources[path]
        mailbox.synchronize()
        return [(mailbox.header, _WRITTEN, after), setting(self, "_steps_written", steps)]

    def flush(self) -> None:
        """A message in the mailbox needs nothing more, so this only checks that it can arrive."""
        if self._process != _this_process():
            raise ValueError(
                "a copy of this writer is in use elsewhere; give each process a writer of its own, "
                "and call inbox.writer(index) again for a successor"
            )
        if self._mailbox.header[_IS_REPLACED]:
            raise BrokenPipeError("inbox.writer has given this writer a successor")
        if self._presence.has_hung_up():
            raise BrokenPipeError("the inbox is closed, or its process has ended")

    def close(self) -> None:
        if self._process == _this_process():
            self._mailbox.header[_IS_CLOSED] = True
        if self._at_exit is not None:
            self._at_exit.cancel()

    def _wait_until_read(self, position: int, steps: int) -> None:
        header, began = self._mailbox.header, time.monotonic()
        self.flush()
        while header[_READ] < position or header[_STEPS_READ] < steps:
            waited = time.monotonic() - began
            if self._make_room and (make_room := self._make_room()) and make_room():
                continue
            if self._timeout is not None and waited >= self._timeout:
                raise TimeoutError(
                    f"the mailbox stayed full for {self._timeout:g} s; is inbox.receive called?"
                )
            pause(waited)
            self.flush()

    def _close_at_exit(self, writer: Writer) -> None:
        self._timeout = _SECONDS_AT_EXIT
        try:
            writer.close()
        except BrokenPipeError:
            pass  # nobody wants the steps any more
        except TimeoutError:
            warnings.warn(
                "a writer's last steps are lost, as its mailbox is full; call writer.close(), "
                "which waits for room",
                stacklevel=1,
            )


def pause(waited: float) -> None:
    """Sleep between two looks at the other side, for longer as the wait goes on."""
    time.sleep(min(1e-4 + waited / 8, _LONGEST_PAUSE))


def _this_process() -> int:
    return int.from_bytes(process_token()[:7], "little") + 1


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
