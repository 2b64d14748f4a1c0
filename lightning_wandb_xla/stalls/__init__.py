"""``stall_timeout``: which rank holds up a job that is stuck."""
