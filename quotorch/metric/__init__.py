"""`MetricLearner`: arrays in, a projection out. It knows no files."""

from quotorch import _geoopt  # noqa: F401
