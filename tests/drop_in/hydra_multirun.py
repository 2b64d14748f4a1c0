"""HYDRA'S ARGUMENTS: each job constructs a logger, and none finishes its run."""

import common
import hydra

from lightning_wandb_xla import XlaSafeWandbLogger


@hydra.main(version_base="1.3")
def main(cfg):
    common.trainer(XlaSafeWandbLogger(config=cfg)).fit(common.Regression(cfg.lr))


if __name__ == "__main__":
    main()
