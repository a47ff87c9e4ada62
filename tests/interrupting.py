"""Stopping a call at each of its lines in turn, as Ctrl-C or a signal handler can."""

import itertools
import sys
import threading
from pathlib import Path

import episodic

SOURCE = str(Path(episodic.__file__).parent)


def run_until_line(call, number, handler):
    """Run `call`, with `handler()` just before the library's line `number`, counted from 0.

    Returns whether the call had that many lines. A KeyboardInterrupt from the handler ends it.
    """
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        if not reached:
            raise
    finally:
        sys.settrace(before)
    return bool(reached)


def ctrl_c():
    raise KeyboardInterrupt


def works_in_another_thread(call):
    """False if `call` waits for a lock that this thread still holds."""
    done = []
    thread = threading.Thread(target=lambda: done.append(call()), daemon=True)
    thread.start()
    thread.join(10)
    return bool(done)
