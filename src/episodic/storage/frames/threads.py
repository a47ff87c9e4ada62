"""Decoding on several threads, which pays because the codecs release the interpreter's lock."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from episodic.primitives.helper_thread import num_threads, run_shared


def run_all(tasks: Sequence[Callable[[], object]]) -> None:
    """Run the tasks on every core. Errors are raised here."""
    run_shared(tasks, num_threads())
