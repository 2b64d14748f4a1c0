"""Who am I: launcher, host, ordinal. And Lightning's rank, bound to each PJRT thread."""
