"""Batch samplers: seeded, aware of distributed ranks, and resumable."""

from quotorch._util.imports import publish
from quotorch.samplers._balanced import ClassBalancedSampler
from quotorch.samplers._classes import Classes
from quotorch.samplers._episodes import EpisodeSampler
from quotorch.samplers._matched import MatchedGroupsSampler
from quotorch.samplers._two_stream import TwoStreamSampler

__all__ = ["ClassBalancedSampler", "EpisodeSampler", "MatchedGroupsSampler", "TwoStreamSampler"]
publish(__name__, Classes)
