"""Imports geoopt without its deprecation warnings. Each package that needs geoopt imports this first."""

import warnings

with warnings.catch_warnings():
    # geoopt scripts some functions as it is imported, and torch has deprecated that.
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.script")
    import geoopt  # noqa: F401
