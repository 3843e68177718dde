"""Settings and data give a plan, the plan names a method, and one loop trains by it."""

from quotorch.training import _old_paths

_old_paths.register()
