"""Telling and reading D4RL's layout."""

from __future__ import annotations

from typing import Any

from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, flat, usual_names
from episodic.primitives import nest
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

NAMES = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "terminals": "terminated",
    "timeouts": "truncated",
}
ENDS = "episode_terminals"  # d3rlpy's key for the true ends
_REQUIRED = ("observations", "actions", "terminals")
_FLAGS = ("terminated", "truncated", ENDS)


def resembles(evidence: Evidence) -> bool:
    is_old_d3rlpy = evidence.has_keys("create_mask") and not evidence.has_keys("version")
    return not is_old_d3rlpy and any(map(evidence.has_keys, ("observations", "rewards")))


def doubt(evidence: Evidence) -> str | None:
    if missing := [key for key in _REQUIRED if key not in evidence.keys]:
        return f"A D4RL file needs {', '.join(missing)}."
    if evidence.has_keys("timeouts"):  # no other layout has that key
        return None
    if evidence.has_keys("discrete_action") and not evidence.has_keys("version"):
        return 'If each reward followed the action on its own row, pass format="d4rl".'
    has_pairs = evidence.has_keys("next_observations")
    if evidence.has_keys("valids") or not (has_pairs or evidence.has_keys("rewards")):
        return 'If every row is a step, pass format="d4rl".'
    key = _key_that_disagrees(evidence, has_pairs)
    if key is None:
        return None
    return f'{key} does not agree with terminals; to follow terminals alone, pass format="d4rl".'


def _key_that_disagrees(evidence: Evidence, has_pairs: bool) -> str | None:
    """A key of another writer's which shows that `terminals` does not mean what D4RL's does."""
    others = [key for key in ("masks", *usual_names.BOUNDARY_NAMES) if key in evidence.keys]
    terminals, masks = (evidence.arrays.get((key,)) for key in ("terminals", "masks"))
    if others == ["terminals"] or terminals is None or {ENDS, "truncated"} & {*others}:
        return None
    options = evidence.options()
    ends = flat.read_flags(terminals, options)
    if masks is not None and masks.shape == terminals.shape:
        terminates = options.read_one(masks).ravel() == 0
        if (terminates != ends).any():
            return "masks"
    return None if has_pairs else usual_names.key_with_other_ends(evidence.arrays, ends, options)


def read(
    evidence: Evidence,
    options: LoadOptions,
    split: Any = None,
    max_episode_steps: int | None = None,
) -> Episodes:
    fields.require(evidence.arrays, _REQUIRED, "a D4RL file")
    arrays, about = {}, {}
    for path, array in evidence.arrays.items():
        if path[0] == "metadata" or not (array.shape or path[0] in NAMES):
            about[_without_prefix(path, "metadata")] = array
        else:
            arrays[path] = array
    arrays = fields.renamed(arrays, NAMES)
    flags = {name: arrays.pop((name,)) for name in _FLAGS if (name,) in arrays}
    steps = flat.Steps(arrays, flags, options)
    ends = steps.flag(ENDS) if ENDS in flags else steps.flag("terminated") | steps.flag("truncated")
    cut = steps.cut(ends, split, max_episode_steps)

    labels = nest.under(about, "per_episode")  # our writer's
    if any(len(path) < 2 or a.shape[:1] != (cut.total,) for path, a in labels.items()):
        labels = {}  # the file has been split anew, so they stay in the metadata
    others = {path: array for path, array in about.items() if path not in labels}
    return fields.as_episodes(
        cut.columns,
        cut.offsets,
        cut.finals,
        metadata=evidence.attributes | fields.read_metadata(others, options),
        per_episode=fields.read_rows({p[1:]: a for p, a in labels.items()}, cut.indices, options),
    )


def _without_prefix(path: Path, key: str) -> Path:
    return path[1:] if path[0] == key and len(path) > 1 else path
