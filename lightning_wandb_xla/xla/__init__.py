"""What only a job on XLA needs. It is loaded once the runtime of torch-xla is in use."""
