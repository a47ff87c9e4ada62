"""The classes that a file may hold. No other object is ever made from one."""

from __future__ import annotations

import functools
import importlib

from episodic.primitives.state import Saveable

# From the tag in the file, which never changes, to where the class is now.
SAVED_CLASSES = {
    "Episodes": "episodic.Episodes",
    "Buffer": "episodic.Buffer",
    "Sampler": "episodic.Sampler",
    "Mix": "episodic.Mix",
    "Prioritized": "episodic.Prioritized",
    "Windows": "episodic.Windows",
    "Transitions": "episodic.Transitions",
    "WholeEpisodes": "episodic.WholeEpisodes",
    "Goals": "episodic.Goals",
    "Offsets": "episodic.Offsets",
    "Frames": "episodic.Frames",
    "FrameColumn": "episodic.storage.frames.column.FrameColumn",
    "BlobStore": "episodic.storage.frames.blob_store.BlobStore",
    "JoinedStore": "episodic.storage.frames.joined.JoinedStore",
    "ChunkStore": "episodic.storage.frames.chunk_store.ChunkStore",
    "RowStore": "episodic.storage.frames.rows.RowStore",
    "EpisodeStats": "episodic.metrics.EpisodeStats",
    "Recent": "episodic.metrics.Recent",
    "Counter": "episodic.metrics.Counter",
    "RunningMeanVar": "episodic.metrics.RunningMeanVar",
    "VideoStore": "episodic.storage.frames.video.VideoStore",
    "bandits.Bernoulli": "episodic.bandits.Bernoulli",
    "bandits.Gaussian": "episodic.bandits.Gaussian",
    "bandits.Piecewise": "episodic.bandits.Piecewise",
    "bandits.Linear": "episodic.bandits.Linear",
    "bandits.DriftingLinear": "episodic.bandits.DriftingLinear",
    "bandits.Wheel": "episodic.bandits.Wheel",
    "bandits.Classification": "episodic.bandits.Classification",
    "bandits.PerArm": "episodic.bandits.PerArm",
    "bandits.EpsilonGreedy": "episodic.bandits.EpsilonGreedy",
    "bandits.UCB1": "episodic.bandits.UCB1",
    "bandits.Thompson": "episodic.bandits.Thompson",
    "bandits.LinUCB": "episodic.bandits.LinUCB",
    "bandits.LinearThompson": "episodic.bandits.LinearThompson",
}
DATASET, BUFFER = "Episodes", "Buffer"
GENERATOR = "Generator"  # NumPy's, which are saved as objects so that sharing one survives


@functools.cache
def class_of(tag: str) -> type[Saveable]:
    """The class is imported only now, so a file needs only the extras of what it holds."""
    if tag not in SAVED_CLASSES:
        raise ValueError(f"it holds an unknown kind of object, {tag!r}; upgrade episodic")
    module, _, name = SAVED_CLASSES[tag].rpartition(".")
    kind: type[Saveable] = getattr(importlib.import_module(module), name)
    return kind


def tag_of(kind: type) -> str | None:
    """None for any class that is not in the table, even a subclass of one that is."""
    named = (tag for tag, path in SAVED_CLASSES.items() if path.endswith(f".{kind.__name__}"))
    return next((tag for tag in named if class_of(tag) is kind), None)
