"""`minimize`: deterministic solvers that run until the gradient vanishes."""
