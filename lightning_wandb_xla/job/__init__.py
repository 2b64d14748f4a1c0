"""What the processes of one job tell each other, through a shared folder and the store of the process group."""
