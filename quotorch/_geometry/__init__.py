"""What the manifolds, the optimizers and the checks share. Import this before geoopt, to keep that silent."""

import warnings

with warnings.catch_warnings():
    # geoopt scripts some functions as it is imported, and torch has deprecated that.
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.script")
    import geoopt  # noqa: F401
