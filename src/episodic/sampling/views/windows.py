"""Runs of consecutive steps, inside one episode or along an environment's stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from episodic.primitives.checks import checked_names, whole_number
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.settings import checked_flag, checked_pad, checked_steps
from episodic.sampling.views import base
from episodic.sampling.views.base import Leaf, Reader, View
from episodic.sampling.views.stream import STREAM_KEYS, StreamReader
from episodic.sampling.views.window_reader import WindowReader
from episodic.storage.store import Store


@dataclass(frozen=True)
class Windows(View):
    """Every field as [B, length, ...]. The window at anchor `t` starts at `t - before`.

    With `pad=None` it lies inside its episode. With "zero" or "edge" it may hang over the start
    by `before` and over a finished episode's end by `after` (default: until every step is an
    anchor), and `mask` is added. With `stride`, every stride-th anchor is eligible.

    `fields` is a list of names, or a dict of name to number of rows; `obs` may have `length + 1`.
    `cross_episodes` reads along an environment's stream, with final observations as rows.
    """

    default_by: ClassVar[str] = "length"

    length: int
    pad: str | None = None
    before: int = 0
    after: int | None = None
    stride: int = 1
    fields: Sequence[str] | Mapping[str, int] | None = None
    cross_episodes: bool = False

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("before", 0), ("stride", 1)):
            self._check(name, checked_steps, least=least)
        self._check_if_given("after", checked_steps, least=0)
        self._check("pad", checked_pad)
        self._check("cross_episodes", checked_flag)
        if self.before >= self.length:
            raise ValueError(
                f"before={self.before} leaves the anchor outside a window of {self.length}"
            )
        if self.after and self.pad is None:
            raise ValueError(
                f'after={self.after} hangs over the episode\'s end; pass pad="zero" or "edge"'
            )
        self._check_if_given(
            "fields", self._lengths if isinstance(self.fields, Mapping) else checked_names
        )
        if self.cross_episodes and (self.pad or self._reads_next()):
            raise ValueError(
                "cross_episodes takes no pad, next_obs or longer obs: its windows run on into the "
                "next episode, and final observations are rows of their own"
            )

    def _lengths(self, name: str, fields: Mapping[str, Any]) -> dict[str, int]:
        lengths = {}
        for field in checked_names(name, list(fields)):
            lengths[field] = whole_number(f"the length of {field}", fields[field])
            most = self.length + (field.split("/")[0] == "obs")
            if lengths[field] > most:
                raise ValueError(
                    f"{field} can have at most {most} rows in a window of {self.length}, not "
                    f"{lengths[field]}"
                )
        return lengths

    def _reads_next(self) -> bool:
        longer = isinstance(self.fields, Mapping) and self.length + 1 in self.fields.values()
        return longer or base.names_next_obs(self.fields or ())

    def eligibility(self, store: Store) -> Eligibility:
        ahead = self.length - 1 - self.before
        after = ahead if self.after is None else self.after
        return Eligibility(
            behind=self.before,
            padded=self.pad is not None,
            ahead=ahead,
            overhang=0 if self.pad is None else after,
            stride=self.stride,
            reads_next=self._reads_next(),
            crosses=self.cross_episodes,
        )

    def added_keys(self) -> list[str]:
        if self.cross_episodes:
            return list(STREAM_KEYS)
        return ["mask"] if self.pad else []

    def leaves(self, store: Store) -> list[Leaf]:
        return base.chosen_leaves(store, self.fields, self.length)

    def reader(self, store: Store, leaves: list[Leaf]) -> Reader:
        if self.cross_episodes:
            return StreamReader(store, leaves, self.length, self.before).read
        reads_next = self._reads_next()
        return WindowReader(store, leaves, self.length, self.before, self.pad, reads_next).read
