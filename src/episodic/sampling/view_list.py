"""A sampler's `view` argument: one view, and the offsets and goals that are listed with it."""

from __future__ import annotations

import dataclasses
from typing import Any

from episodic.sampling.eligibility import Eligibility
from episodic.sampling.views.base import View
from episodic.sampling.views.goals import Goals
from episodic.sampling.views.offsets import Offsets
from episodic.storage.store import Store


def split_views(view: Any) -> tuple[View, list[Offsets | Goals]]:
    """The main view, and those that follow it."""
    parts = list(view) if isinstance(view, list | tuple) else [view]
    followers = [part for part in parts if isinstance(part, Offsets | Goals)]
    main = [part for part in parts if not isinstance(part, Offsets | Goals)]
    offsets = [part for part in followers if isinstance(part, Offsets)]
    if offsets and not main:
        main = [followers.pop(followers.index(offsets[0]))]
    if len(main) != 1 or not isinstance(main[0], View):
        raise TypeError(
            "the view must be Windows(...), Transitions(), WholeEpisodes() or Offsets(...), "
            f"or a list of one of them and any Offsets(...) and Goals(), not {view!r}"
        )
    return main[0], followers


def joint_eligibility(
    store: Store, view: View, followers: list[Offsets | Goals], completed_only: bool
) -> Eligibility:
    """The anchors that all of them can serve."""
    rule = view.eligibility(store)
    goals = [part for part in followers if isinstance(part, Goals)]
    return dataclasses.replace(
        rule,
        finished_only=rule.finished_only or completed_only or bool(goals),
        needs_later_obs=any(part.future for part in goals),
        also=tuple(part.eligibility(store) for part in followers if isinstance(part, Offsets)),
    )
