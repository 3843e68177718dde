"""A run's folder: its formats, checkpoints, atomic writes and report."""
