"""Waiting for Ray's actors, with Python's own errors."""

from __future__ import annotations

import math
import time
from typing import Any

import ray

_LONGEST_CALL = 10.0  # seconds for which an actor holds a call that waits
_LOOK_EVERY = 0.05  # seconds, at whether a slow actor has died
_RESTARTING, _DEAD = 3, 4  # in Ray's table of actors


def is_down(actor: Any) -> bool:
    """Ray knows of a death at once, but fails a call only seconds later, and has no public way to
    ask. This is what its own libraries use."""
    return actor._get_local_state() in (_RESTARTING, _DEAD)


class Deadline:
    """For several waits together. Their `what` completes the message "waited 60 s for ..."."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._began = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    @property
    def remaining(self) -> float:
        return math.inf if self._timeout is None else max(self._timeout - self.waited, 0.0)

    def check(self, what: str) -> None:
        if not self.remaining:
            raise self._expired(what)

    def result(self, call: Any, what: str, grace: float = 0.0) -> Any:
        """A call's result, or its own error. The death of its actor is a `BrokenPipeError`."""
        try:
            return ray.get(call, timeout=None if self._timeout is None else self.remaining + grace)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.GetTimeoutError:
            raise self._expired(what) from None
        except ray.exceptions.RayActorError as error:
            raise BrokenPipeError(
                "the sharded buffer is closed, or the process that made it has ended"
            ) from error

    def result_unless_dead(self, actor: Any, call: Any, what: str) -> Any:
        """A call's result, or None as soon as its actor is known to have died."""
        while True:
            try:
                return Deadline(_LOOK_EVERY).result(call, what)
            except BrokenPipeError:
                return None
            except TimeoutError:
                if is_down(actor):
                    return None
                self.check(what)

    def permission(self, method: Any, *arguments: Any, what: str) -> Any:
        """Repeat a call, whose last argument is the seconds that it may wait, until it says yes.

        It is given time to answer, since a permission that nobody collects still counts.
        """
        while True:
            call = method.remote(*arguments, min(self.remaining, _LONGEST_CALL))
            if answer := self.result(call, what, grace=_LONGEST_CALL):
                return answer
            self.check(what)

    def _expired(self, what: str) -> TimeoutError:
        return TimeoutError(f"waited {self._timeout:g} s for {what}")
