"""Streaming statistics of episodes, and the parts for a metric of one's own."""

from episodic.metrics.counter import Counter
from episodic.metrics.episode_stats import EpisodeStats
from episodic.metrics.moments import RunningMeanVar
from episodic.metrics.recent import Recent

__all__ = ["Counter", "EpisodeStats", "Recent", "RunningMeanVar"]
