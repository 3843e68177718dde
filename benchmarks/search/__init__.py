"""`classify` and `audit` on real data."""
