"""Reinforcement-learning experience in pure NumPy."""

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

__version__ = "0.1.0"
