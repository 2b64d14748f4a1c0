seed_everything: 0
model:
  lr: 0.05
trainer:
  max_epochs: 1
  log_every_n_steps: 1
  logger:
    class_path: lightning_wandb_xla.XlaSafeWandbLogger
    init_args:
      project: xla-demo
      entity: my-team
      group: baseline
      tags: [tpu, small]
      watch_model: gradients
      watch_log_freq: 2
      stall_timeout: 600
      health: true
