"""A trained model at work: embedding data, searching it and scoring the searches."""
