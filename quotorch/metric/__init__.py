"""`MetricLearner`: arrays in, a projection out. It knows no files."""

from quotorch import _geometry  # noqa: F401
