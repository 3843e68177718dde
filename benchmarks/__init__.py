"""Speed against peers, and the searches that chose the defaults."""

import quotorch.manifolds  # noqa: F401 (first, as it quiets a warning of geoopt's import)
