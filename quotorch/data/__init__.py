"""Users' data sets: folders, tables, feature files and published layouts."""

from quotorch.data.reading import read_samples
from quotorch.data.samples import Samples

__all__ = ["Samples", "read_samples"]
