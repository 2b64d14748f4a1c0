"""What a logger does beside rows. Each feature is one module, and one line in ``base.FEATURES``."""
