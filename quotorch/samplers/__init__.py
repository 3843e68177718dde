"""Batch samplers: seeded, aware of distributed ranks, and resumable."""

from quotorch.samplers._balanced import ClassBalancedSampler

__all__ = ["ClassBalancedSampler"]
