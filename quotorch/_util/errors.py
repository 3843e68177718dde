class UserError(ValueError):
    """A fault in the user's files or settings. The command line shows it as one line."""
