"""``watch``: histograms of a model's gradients and parameters."""
