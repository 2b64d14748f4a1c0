"""The one implementation that ``lightning`` and ``pytorch_lightning`` share. It imports neither."""
