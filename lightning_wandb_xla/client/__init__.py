"""All that calls wandb. It loads no torch, so that the watchdog stays small."""
