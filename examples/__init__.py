"""Worked problems. Run one as `python -m examples.packing`; it checks its result, and may draw a picture."""
