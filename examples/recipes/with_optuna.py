"""One run for each of Optuna's trials. A pruned trial is a clean stop, and no failure."""

import lightning as L
import optuna
from model import Regression, loader
from optuna_integration import PyTorchLightningPruningCallback

from lightning_wandb_xla import XlaSafeWandbLogger


def objective(trial):
    lr = trial.suggest_float("lr", 1e-4, 0.2, log=True)
    with XlaSafeWandbLogger(project="recipes", group="study", name=f"trial-{trial.number}") as logger:
        pruning = PyTorchLightningPruningCallback(trial, monitor="val/loss")
        trainer = L.Trainer(accelerator="cpu", max_epochs=3, log_every_n_steps=1, logger=logger, callbacks=[pruning])
        trainer.fit(Regression(lr), loader(), loader())
    return trainer.callback_metrics["val/loss"].item()


if __name__ == "__main__":
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for lr in (0.1, 0.001, 0.2):
        study.enqueue_trial({"lr": lr})
    study.optimize(objective, n_trials=3)
