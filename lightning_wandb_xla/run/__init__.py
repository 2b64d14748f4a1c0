"""A run's life: its handle, creating and attaching, the stand-in for other ranks, and its end."""
