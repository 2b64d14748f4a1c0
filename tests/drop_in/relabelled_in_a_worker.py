"""Two ranks each assign the run's labels, config and summary, with no check of their rank, and read them back."""

import common

from lightning_wandb_xla import XlaSafeWandbLogger


class Model(common.Regression):
    def setup(self, stage):
        run, rank = self.logger.experiment, self.global_rank
        run.name, run.notes = f"new-{rank}", f"by {rank}"
        run.tags = (*run.tags[:1], str(rank))
        run.config.update({"rank": rank})
        run.summary["rank"] = rank
        run = self.logger.experiment
        common.note(
            "rank", read=[run.name, run.tags, run.notes, run.config.given, run.config.rank, run.summary["rank"]]
        )


if __name__ == "__main__":
    common.trainer(XlaSafeWandbLogger(tags=["given"], config={"given": 1}), "ddp_fork").fit(Model())
