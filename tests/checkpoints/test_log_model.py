"""``log_model``."""

import itertools
import os
import threading

import common
import pytest
import torch
from harness import until
from internals import session_of
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.log_model import UploadCheckpoints
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session import failures
from lightning_wandb_xla.util.log import LoggingWarning


def uploads(server, log_model, checkpoint, **settings):
    with XlaSafeWandbLogger(log_model=log_model) as logger:
        trainer = common.trainer(logger, callbacks=[checkpoint], enable_checkpointing=True, max_epochs=2, **settings)
        trainer.fit(model := common.Regression())
        trainer.test(model, verbose=False)
    return server.runs[0].artifacts


@pytest.mark.parametrize(
    ("log_model", "settings", "names"),
    [
        (True, {}, ["1"]),
        ("all", {}, ["0", "1"]),
        (True, {"save_top_k": -1}, ["0", "1"]),
        (True, {"save_last": True}, ["1", "last"]),
        (False, {}, []),
    ],
)
def test_each_checkpoint_is_uploaded_once(online, log_model, settings, names):
    checkpoint = ModelCheckpoint(filename="{epoch}", auto_insert_metric_name=False, monitor="val", **settings)
    found = uploads(online, log_model, checkpoint)
    assert [one["metadata"]["original_filename"] for one in found] == [f"{name}.ckpt" for name in names]
    assert all(one["files"] == {"model.ckpt": None} and one["metadata"]["score"] > 0 for one in found)


class Folders(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(f"{path}/shards")
        torch.save(checkpoint, f"{path}/meta.pt")
        torch.save({}, f"{path}/shards/0.pt")


def test_a_folder_is_uploaded_whole(online):
    (artifact,) = uploads(online, True, ModelCheckpoint(), plugins=[Folders()])
    assert set(artifact["files"]) == {"model.ckpt/meta.pt", "model.ckpt/shards/0.pt"}


def test_a_remote_path_becomes_a_reference(online):
    (artifact,) = uploads(online, True, ModelCheckpoint("memory://models", "best"))
    assert artifact["files"] == {"model.ckpt": "memory://models/best.ckpt"}


class Nowhere(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        pass


def test_nothing_is_skipped_silently(online):
    with pytest.warns(LoggingWarning, match="log_model did not upload .*step=8.ckpt: it cannot be found"):
        assert uploads(online, True, ModelCheckpoint(), plugins=[Nowhere()]) == []


def test_checkpoints_that_are_written_late(online):
    """Each file appears only when the next epoch has begun, long after the logger has heard of it."""
    begun, written = threading.Semaphore(0), threading.Semaphore(0)

    class Late(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            begun.acquire()
            super().save_checkpoint(*args, **kwargs)
            written.release()

    def next_epoch(trainer, model):
        if trainer.current_epoch:
            begun.release()
            written.acquire()

    callbacks = [
        ModelCheckpoint(filename="{epoch}", monitor="val", save_top_k=2),
        LambdaCallback(on_train_epoch_start=next_epoch, on_train_end=next_epoch),
    ]
    with XlaSafeWandbLogger(log_model="all") as logger:
        settings = {"enable_checkpointing": True, "max_epochs": 2, "plugins": [AsyncCheckpointIO(Late())]}
        common.trainer(logger, callbacks=callbacks, **settings).fit(common.Regression())
    assert [one["metadata"]["original_filename"] for one in online.runs[0].artifacts] == [
        "epoch=0.ckpt",
        "epoch=1.ckpt",
    ]


def test_a_remote_checkpoint_that_wandb_cannot_refer_to_names_the_extras(online, monkeypatch):
    monkeypatch.setattr("wandb.Artifact.add_reference", lambda *args, **kwargs: __import__("google_cloud_storage"))
    with pytest.warns(LoggingWarning, match=r"google_cloud_storage.*pip install 'wandb\[gcp\]' or 'wandb\[aws\]'"):
        assert uploads(online, True, ModelCheckpoint("memory://extras", "best")) == []


def test_a_failed_upload_is_tried_again(online, monkeypatch):
    log, calls = annotate.log_checkpoint, itertools.count()
    monkeypatch.setattr(annotate, "log_checkpoint", lambda *args: log(*args) if next(calls) else 1 / 0)
    with pytest.warns(LoggingWarning, match="did not upload .*0.ckpt"):
        found = uploads(
            online, "all", ModelCheckpoint(filename="{epoch}", auto_insert_metric_name=False, save_top_k=-1)
        )
    assert sorted(one["metadata"]["original_filename"] for one in found) == ["0.ckpt", "1.ckpt"]


def test_a_long_upload_does_not_hold_up_the_failure_report(online, here, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(annotate, "log_checkpoint", lambda *args: began.set() or may_end.wait(200))
    with XlaSafeWandbLogger(log_model="all") as logger:
        session_of(logger).activate(has_other_processes=True)
        session_of(logger).plugin(UploadCheckpoints).report(
            "callback", [{"path": str(here / "late.ckpt")}], are_due=True
        )
        (here / "late.ckpt").touch()
        assert began.wait(60)
        session_of(logger).job.add_cause(Rank(1, 2, 1, 0), failures.cause_of(Rank(1, 2, 1, 0), ValueError()))
        until(lambda: "failed" in online.runs[0].tags, 30)
        may_end.set()


def test_one_process_neither_ticks_nor_lists_the_shared_folder_while_it_trains(online, monkeypatch):
    listed, seen, listdir = [], [], os.listdir

    def begin(trainer, model):
        monkeypatch.setattr(os, "listdir", lambda path=".": listed.append(str(path)) or listdir(path))

    with XlaSafeWandbLogger(log_model="all") as logger:
        session = session_of(logger)
        watcher = LambdaCallback(on_train_start=begin, on_train_end=lambda *_: seen.extend(["ended", *listed]))
        callbacks = [ModelCheckpoint(), watcher]
        common.trainer(logger, callbacks=callbacks, enable_checkpointing=True, max_epochs=2).fit(common.Regression())
        assert not session.needs_ticks
    assert len(online.runs[0].artifacts) == 2 and seen and str(session.job.folder.path) not in seen
