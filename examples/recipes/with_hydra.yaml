lr: 0.1
model:
  _target_: model.Regression
  lr: ${lr}
logger:
  _target_: lightning_wandb_xla.XlaSafeWandbLogger
  project: recipes
  name: lr-${lr}
  tags: [hydra]
  save_dir: ${hydra:runtime.output_dir}
trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  max_epochs: 1
  log_every_n_steps: 1
