"""Reinforcement-learning experience in pure NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from episodic import metrics
from episodic.formats.errors import FormatError
from episodic.formats.loading import load
from episodic.formats.saving import save
from episodic.formats.scores import normalized_score
from episodic.metrics import EpisodeStats
from episodic.primitives.ragged import Ragged
from episodic.sampling.mix import Mix
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Sampler
from episodic.sampling.views.goals import Goals
from episodic.sampling.views.transitions import Transitions
from episodic.sampling.views.whole import WholeEpisodes
from episodic.sampling.views.windows import Windows
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes
from episodic.sources.schema import Spec

if TYPE_CHECKING:
    from episodic import bandits

__version__ = "0.1.0"
__all__ = [
    "Buffer",
    "EpisodeStats",
    "Episodes",
    "FormatError",
    "Goals",
    "Mix",
    "Prioritized",
    "Ragged",
    "Sampler",
    "Spec",
    "Transitions",
    "WholeEpisodes",
    "Windows",
    "bandits",
    "load",
    "metrics",
    "normalized_score",
    "save",
]


def __getattr__(name: str) -> Any:
    """`bandits` is imported on first use, to keep `import episodic` quick."""
    if name == "bandits":
        return importlib.import_module("episodic.bandits")
    raise AttributeError(f"module 'episodic' has no attribute {name!r}")
