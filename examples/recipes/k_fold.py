"""One run for each fold, in one group. Each also gets the mean, which is known only after the last fold."""

import lightning as L
from model import DATA, Regression, loader
from sklearn.model_selection import KFold
from torch.utils.data import Subset

from lightning_wandb_xla import XlaSafeWandbLogger


def main():
    loggers, losses = [], []
    for fold, parts in enumerate(KFold(3).split(DATA)):
        loggers.append(XlaSafeWandbLogger(project="recipes", group="k-fold", name=f"fold-{fold}"))
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, logger=loggers[-1])
        trainer.fit(Regression(), *(loader(Subset(DATA, part)) for part in parts))
        losses.append(trainer.callback_metrics["val/loss"].item())
    for logger in loggers:
        logger.experiment.summary["mean_loss"] = sum(losses) / len(losses)


if __name__ == "__main__":
    main()
