"""Small parts that know nothing of geometry: checks, errors, files, labels, progress and tables."""
