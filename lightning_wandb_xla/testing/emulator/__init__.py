"""Lays the CPU out like a TPU, under Lightning's real XLA strategy and torch-xla's real launcher."""
