"""Demos that compare a plain layer with both geometries."""
