"""A fair test of each published claim."""
