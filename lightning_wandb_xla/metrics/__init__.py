"""Gets values off the device cheaply: deferred reads, per-core values and ``watch``."""
