"""Speed against peers, and the searches that chose the defaults."""
