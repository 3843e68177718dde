"""The training service and its client. Its routes are public; these modules are not."""
