"""One open wandb run: create, attach, send, upload and finish. And the stand-in for ranks that do not write."""
