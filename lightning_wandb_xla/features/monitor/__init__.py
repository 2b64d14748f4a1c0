"""``stall_timeout`` and ``health``: why a job is stuck or slow. The watchdog's own modules do not import torch."""
