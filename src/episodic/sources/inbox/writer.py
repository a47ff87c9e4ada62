"""What an actor feeds in place of a buffer that lives in another process."""

from __future__ import annotations

import contextlib
from time import monotonic
from typing import Any, Protocol

from episodic.primitives.checks import as_array
from episodic.primitives.journal import Write
from episodic.primitives.nest import Nest
from episodic.sources.inbox.message import Message, WriterSettings
from episodic.sources.inbox.outbox import Outbox


class Channel(Protocol):
    """Carries one writer's messages in order. Once the other side is gone, or the writer has a
    successor, its methods raise `BrokenPipeError`."""

    def open(self, writer: Writer) -> None:
        """Called at the writer's first use, in the process that uses it."""

    def sending(self, message: Message) -> list[Write]:
        """Wait for room, and return the writes that send the message."""

    def flush(self) -> None:
        """Wait until what has been sent no longer depends on this process."""

    def close(self) -> None: ...


class Writer:
    """Takes steps as a `Buffer` does, with the same checks, and sends them in blocks.

    A block is sent by the first call after it is full, or after a short delay, and by `flush`. A
    call that has to wait does so before it takes its steps, so after a `TimeoutError` it can be
    repeated. Pass a writer to its process before its first use, and use it from one thread.
    """

    def __init__(self, settings: WriterSettings, channel: Channel) -> None:
        self._settings, self._channel = settings, channel
        self._outbox: Outbox | None = None
        self._rows_left, self._send_at = 0, 0.0
        self._is_closed = False

    @property
    def num_envs(self) -> int | None:
        return self._settings.num_envs

    @property
    def autoreset(self) -> str:
        return self._settings.autoreset

    @property
    def block_steps(self) -> int:
        """The most steps in one block."""
        return self._settings.block_steps

    def __repr__(self) -> str:
        return f"Writer(num_envs={self.num_envs}, autoreset={self.autoreset!r})"

    def start(self, obs: Nest, envs: Any = None) -> None:
        """As `Buffer.start`."""
        self._opened().buffer.start(obs, envs)

    def add(
        self,
        action: Nest,
        next_obs: Nest,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        envs: Any = None,
        **extras: Nest,
    ) -> None:
        """As `Buffer.add`."""
        if self._rows_left <= 0 or monotonic() > self._send_at:
            self._send()
        self._rows_left -= 1
        self._feed.add(
            self._feed, action, next_obs, reward, terminated, truncated, info, envs, extras
        )

    def add_rollout(
        self,
        action: Nest,
        next_obs: Nest,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        envs: Any = None,
        **extras: Nest,
    ) -> None:
        """As `Buffer.add_rollout`, except that the steps have no ids yet."""
        outbox, shape = self._opened(), as_array("terminated", terminated).shape
        rows = shape[0] if shape else 0
        if rows > self._rows_left or monotonic() > self._send_at:
            self._send()
        self._rows_left -= rows
        outbox.grow_to(rows)  # only if no rows are left, so `_send` finds the new buffer for `add`
        outbox.buffer.add_rollout(
            action, next_obs, reward, terminated, truncated, info, envs, **extras
        )
        if self._rows_left <= 0:
            with contextlib.suppress(TimeoutError):  # the steps are taken; the next call waits
                self._send()

    def flush(self) -> None:
        """Send every step so far. They then arrive even if this process dies."""
        self._send()
        self._channel.flush()

    def close(self) -> None:
        """Flush, and take no more steps. Open episodes stay open until there is a successor."""
        if not self._is_closed:
            if not self._opened().is_empty():
                self._send()
            self._channel.close()
            self._rows_left, self._is_closed = 0, True

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._outbox is not None:
            raise ValueError(
                "this writer is in use, and a copy would repeat its steps; pass a writer to its "
                "process before its first use, or ask for its successor"
            )
        return Writer, (self._settings, self._channel)

    def _opened(self) -> Outbox:
        if self._is_closed:
            raise ValueError("this writer is closed; ask for its successor with writer(index)")
        if self._outbox is None:
            outbox = Outbox(self._settings)
            self._channel.open(self)
            self._outbox = outbox
            self._begin_block(outbox)
        return self._outbox

    def _send(self) -> None:
        outbox = self._opened()
        while not outbox.is_empty():
            message, noting = outbox.next_message()
            sending = self._channel.sending(message) if message.parts.size else []
            outbox.buffer.journal.commit([*sending, noting])
        self._begin_block(outbox)

    def _begin_block(self, outbox: Outbox) -> None:
        self._feed = outbox.buffer.feed
        self._send_at = monotonic() + self._settings.delay
        self._rows_left = self._settings.block_rows
