"""What scripts do after a ``ddp`` fit, on every rank and without a guard."""

import common
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.util.timeouts import timeouts

timeouts.join = 1000  # a rank that waited for rank 0 would time the test out
trainer, model = common.trainer(XlaSafeWandbLogger(save_dir="first"), "ddp"), common.Regression()
trainer.fit(model)
wandb.finish()  # only rank 0 has a wandb.run
trainer.test(model, verbose=False)
common.trainer(second := XlaSafeWandbLogger(save_dir="second"), "ddp").fit(common.Regression())
common.note("second", version=second.version)
common.trainer(XlaSafeWandbLogger(save_dir="lone")).test(model, verbose=False)
