"""What the processes of one job tell each other: the shared folder, the handle, failures and signals."""
