"""Settings and data give a plan, the plan names a method, and one loop trains by it."""
