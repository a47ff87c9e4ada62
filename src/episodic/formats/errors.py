"""The error for files that cannot be read as they should."""

from __future__ import annotations

import errno

_NOT_THE_FILES_FAULT = (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.EMFILE)


class FormatError(ValueError):
    """A file is damaged, cut short, foreign or unsafe. The message names the file and the cause."""


def printable(text: str) -> str:
    r"""Text from a file, on one line and with nothing that a terminal would obey.

    >>> print(printable("a\x1b[2J\n"))
    a\x1b[2J\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class blaming:
    """Whatever goes wrong inside the block is a FormatError of this file or key.

    The libraries that parse files raise nearly every kind of exception on damaged input.
    """

    def __init__(self, name: object) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, ImportError):
            return
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            return
        cause = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        raise FormatError(printable(f"{self._name}: {cause}")) from error
