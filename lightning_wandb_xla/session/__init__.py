"""One logger's run in this process. ``role`` says who writes, and ``state`` says when and how the run ends."""
