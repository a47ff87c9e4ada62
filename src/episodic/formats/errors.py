"""The error for files that cannot be read as they should."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

_NOT_THE_FILES_FAULT = (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.EMFILE)


class FormatError(ValueError):
    """A file is damaged, cut short, foreign or unsafe. The message names the file and the cause."""


def printable(text: str) -> str:
    r"""Text from a file, on one line and with nothing that a terminal would obey.

    >>> print(printable("a\x1b[2J\n"))
    a\x1b[2J\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextlib.contextmanager
def blaming(name: object) -> Iterator[None]:
    """Whatever goes wrong inside is a FormatError of this file or key.

    The libraries that parse files raise nearly every kind of exception on damaged input.
    """
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            raise
        cause = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        raise FormatError(printable(f"{name}: {cause}")) from error
