"""What stays alive, and for how long: our patches, and the tensors of a row."""

import gc
import weakref

import common
import torch
import torch_xla
from common import note
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector

from lightning_wandb_xla import XlaSafeWandbLogger


def targets():
    syncs = ("_xla_step_marker", "_xla_sync_multi", "_run_cached_graph", "_clear_pending_irs")
    return {
        "syncs": [getattr(torch_xla._XLAC, name) for name in syncs],
        "other logger": [CSVLogger.log_metrics, CSVLogger.save, CSVLogger.finalize],
        "lightning": [_LoggerConnector.log_metrics, _LoggerConnector.metrics, common.L.Fabric.log_dict],
    }


ORIGINAL = targets()


def note_patched(when):
    note(when, patched=[name for name, now in targets().items() if now != ORIGINAL[name]])


class Model(common.Regression):
    def on_train_end(self):
        note_patched("training")


def patches():
    logger = XlaSafeWandbLogger(save_dir="patches")
    common.trainer([logger, CSVLogger("csv")], "tpu1").fit(Model())
    logger.log_metrics({"late": torch.ones((), device="xla") * 2})
    logger.finish()
    note_patched("finished")


def own_values():
    with XlaSafeWandbLogger(save_dir="own", per_core=True) as logger:
        value = torch.ones((), device="xla") * 3
        logger.log_metrics({"value": value}, 0)
        reference = weakref.ref(value)
        del value
        note("own values", is_alive=reference() is not None)


patches()
gc.collect()
note_patched("gone")
own_values()
