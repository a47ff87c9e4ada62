"""Reinforcement-learning experience in pure NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from episodic.formats.errors import FormatError
from episodic.primitives.ragged import Ragged
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes
from episodic.sources.schema import Spec
from episodic.storage.frames.settings import Frames

if TYPE_CHECKING:
    from episodic import bandits, metrics
    from episodic.formats.appending import append
    from episodic.formats.loading import load
    from episodic.formats.saving import save
    from episodic.formats.scores import normalized_score
    from episodic.metrics import EpisodeStats
    from episodic.sampling.advantages import gae
    from episodic.sampling.minibatches import minibatches
    from episodic.sampling.mix import Mix
    from episodic.sampling.prioritized import Prioritized
    from episodic.sampling.sampler import Sampler
    from episodic.sampling.views.goals import Goals
    from episodic.sampling.views.offsets import Offsets
    from episodic.sampling.views.transitions import Transitions
    from episodic.sampling.views.whole import WholeEpisodes
    from episodic.sampling.views.windows import Windows
    from episodic.sources.inbox.inbox import Inbox

__version__ = "0.2.0"
__all__ = [
    "Buffer",
    "EpisodeStats",
    "Episodes",
    "FormatError",
    "Frames",
    "Goals",
    "Inbox",
    "Mix",
    "Offsets",
    "Prioritized",
    "Ragged",
    "Sampler",
    "Spec",
    "Transitions",
    "WholeEpisodes",
    "Windows",
    "append",
    "bandits",
    "gae",
    "load",
    "metrics",
    "minibatches",
    "normalized_score",
    "save",
]


_ON_FIRST_USE = {  # to keep `import episodic` quick
    "EpisodeStats": "metrics",
    "Goals": "sampling.views.goals",
    "Inbox": "sources.inbox.inbox",
    "Mix": "sampling.mix",
    "Offsets": "sampling.views.offsets",
    "Prioritized": "sampling.prioritized",
    "Sampler": "sampling.sampler",
    "Transitions": "sampling.views.transitions",
    "WholeEpisodes": "sampling.views.whole",
    "Windows": "sampling.views.windows",
    "append": "formats.appending",
    "bandits": "bandits",
    "gae": "sampling.advantages",
    "load": "formats.loading",
    "metrics": "metrics",
    "minibatches": "sampling.minibatches",
    "normalized_score": "formats.scores",
    "save": "formats.saving",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'episodic' has no attribute {name!r}")
        module = importlib.import_module(f"episodic.{_ON_FIRST_USE[name]}")
        globals()[name] = module if name == _ON_FIRST_USE[name] else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
