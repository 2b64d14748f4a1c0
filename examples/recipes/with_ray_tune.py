"""One run for each of Ray Tune's trials, on a Ray of this machine alone.

Ray 2.61 asks the clouds' metadata servers where it runs, unless ``~/ray_bootstrap_config.yaml`` exists. ``{}`` in it is
enough.
"""

import os

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray on 127.0.0.1.

import lightning as L
import ray
from model import Regression, loader
from ray import tune

from lightning_wandb_xla import XlaSafeWandbLogger


def trial(config, folder):
    # Ray ends a trial's process without running its exit handlers, so finish the run before the report.
    with XlaSafeWandbLogger(project="recipes", name=f"lr-{config['lr']}", save_dir=folder) as logger:
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, logger=logger)
        trainer.fit(Regression(config["lr"]), loader(), loader())
    tune.report({"loss": trainer.callback_metrics["val/loss"].item()})


if __name__ == "__main__":
    ray.init("local", num_cpus=1, resources={"TPU": 0}, include_dashboard=False, _node_ip_address="127.0.0.1")
    results = tune.Tuner(
        tune.with_parameters(trial, folder=os.getcwd()),
        param_space={"lr": tune.grid_search([0.1, 0.01])},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.path.abspath("ray_results")),
    ).fit()
    print(f"Best: {results.get_best_result('loss', 'min').config}")
