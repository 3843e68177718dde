"""The search for the learning rates of the demos."""
