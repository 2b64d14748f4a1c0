"""One run for each of Hydra's jobs: python with_hydra.py --multirun lr=0.1,0.01"""

import hydra
from hydra.utils import instantiate
from model import loader


@hydra.main(config_path=".", config_name="with_hydra", version_base="1.3")
def main(cfg):
    with instantiate(cfg.logger) as logger:
        logger.log_hyperparams(cfg)
        instantiate(cfg.trainer, logger=logger).fit(instantiate(cfg.model), loader())


if __name__ == "__main__":
    main()
