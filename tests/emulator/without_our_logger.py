"""Jobs on the emulator that have no logger of ours."""

import sys

import common
from common import note
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_wandb_xla import XlaRankCallback, XlaSafeWandbLogger
from lightning_wandb_xla.xla import threads


class Model(common.Regression):
    def on_train_end(self):
        weights = self.linear.weight.detach().cpu().flatten().tolist()
        note(
            self.kind,
            ordinal=self.global_rank,
            rank=rank_zero_only.rank + 0,
            type=type(rank_zero_only.rank).__name__,
            weights=weights,
        )


def fit(kind, logger, **kwargs):
    model = Model()
    model.kind = kind
    common.trainer(logger, "tpu", **kwargs).fit(model)
    note(f"{kind} launcher", weights=model.linear.weight.flatten().tolist())


def attempt(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        note(kind, error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    threads.sibling_patches.apply()  # or plain Lightning would fail at random
    note("arguments", argv=sys.argv[1:])
    attempt("stock", fit, "stock fit", WandbLogger(save_dir="stock"))
    fit("callback", CSVLogger("csv"), callbacks=[XlaRankCallback(), XlaRankCallback()])
    XlaSafeWandbLogger(mode="disabled")  # from here on, every Trainer gets the automatic callback
    fit("untouched", False)
