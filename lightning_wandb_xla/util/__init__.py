"""Plumbing that knows nothing of runs. Only ``util.torch`` imports torch."""
