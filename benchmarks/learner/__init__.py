"""`MetricLearner` against its peers, and with each of its parts left out."""
