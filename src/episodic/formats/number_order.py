"""Sorting names by the numbers in them."""

from __future__ import annotations

import re

_DIGITS = re.compile("[0-9]+")


def in_number_order(name: str) -> str:
    """A key to sort by.

    >>> sorted(["demo_10", "demo_9"], key=in_number_order)
    ['demo_9', 'demo_10']
    """
    return _DIGITS.sub(_after_its_length, name)


def _after_its_length(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return chr(min(len(digits), 31)) + digits
