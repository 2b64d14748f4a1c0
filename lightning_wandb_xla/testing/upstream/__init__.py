"""Private names of torch-xla that only the emulator and ``check`` use."""
