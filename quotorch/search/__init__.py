"""A trained model at work: an index to search and classify with, its scores, and an audit of its data."""

from quotorch._util.imports import publish
from quotorch.search.auditing import audit
from quotorch.search.index import Index
from quotorch.search.scoring import evaluate

__all__ = ["Index", "audit", "evaluate"]
publish(__name__)
