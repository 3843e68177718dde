"""Data sets, models, the training loop, run folders and reports."""
