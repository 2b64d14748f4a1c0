"""``health``: where the time of a step goes, and which lines slow or spoil training."""
