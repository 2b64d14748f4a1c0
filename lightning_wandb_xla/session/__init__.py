"""One logger's run in this process. ``Session`` is what the adapters and the plugins see of it."""
