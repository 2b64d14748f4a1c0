"""``watch``: histograms of a model's gradients and parameters. It is loaded only once a model is watched."""
