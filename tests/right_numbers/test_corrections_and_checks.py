"""What is put right on several ranks, and what is named. Each check also meets the nearest script that is correct."""

import re
import warnings

import common
import pytest
import torch
import torchmetrics
from harness import Job, free_port
from lightning.pytorch.callbacks import ModelCheckpoint
from reports import findings, line_of, said
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run

# On XLA


@pytest.fixture(scope="module")
def on_xla(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "on_two_ranks.py", "tpu", "Right", "OneShare", layout="2x1").wait()


@pytest.mark.xla
@pytest.mark.slow
def test_logged_objects_sync_for_the_run_and_for_checkpoints_with_no_hang_and_no_alarm(on_xla):
    summary, notes = on_xla.run("Right").summary, on_xla.notes("right")
    assert [summary[key] for key in ("in step_epoch", "in hook", "gathered")] == [0.5] * 3
    assert (summary["in step_step"], summary["own"], summary["theirs"]) == (0, 0, 2)
    assert [note["best"] for note in notes[:2]] == [0.5, 0.5] and said(on_xla, "Right") == []
    assert sorted(note["seed"] for note in notes[:2]) == sorted(note["seed"] for note in notes[2:])  # no sync was added


@pytest.mark.xla
@pytest.mark.slow
def test_one_cores_share_gets_one_warning_with_its_line(on_xla):
    alone, by_hand, plain = said(on_xla, "OneShare")
    assert "MeanMetric.compute() is the value of one core's data alone" in alone
    assert by_hand.startswith(f"{line_of('on_two_ranks.py', 'by hand')}: MeanMetric.compute() is the value of one")
    assert re.match(f"'plain', logged at {line_of('on_two_ranks.py', 'plain')}, is .* sync_dist=True", plain)


# Under DDP


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "on_two_ranks.py", "ddp_fork", "Ordered", "Swapped", "Even").wait()


def test_keys_in_another_order_and_repeated_samples_are_findings(ddp):
    repeats, order = findings(ddp.run("Swapped"))
    assert repeats.startswith("1 of the 10 samples of each validation are repeats")
    line = line_of("on_two_ranks.py", "swapped")
    assert order.startswith(f"Rank 0's 'cats', logged at {line}, is reduced together with rank 1's 'dogs'")
    assert findings(ddp.run("Ordered")) == [] and ddp.run("Ordered").summary["cats"] == 1


def test_with_even_shards_no_bit_changes(ddp):
    ours, theirs = (sorted(one["bits"] for one in ddp.notes("even") if one["has_logger"] == has) for has in (1, 0))
    assert ours == theirs and len(ours) == 4


@pytest.mark.slow
def test_ranks_that_do_not_all_have_our_logger_still_agree(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    job = Job(tmp_path, "logger_on_rank_zero.py", prefix=[*torchrun, "--local-addr=127.0.0.1"]).wait()
    values = [float.fromhex(note["bits"]) for note in job.notes("even")]
    assert values == [pytest.approx(common.Y.square().mean().item() / 3)] * 2


# Slips with torchmetrics


class Scored(common.Regression):
    def __init__(self, is_right):
        super().__init__()
        self.is_right, self.f1, self.accuracy = is_right, BinaryF1Score(), BinaryAccuracy()
        self.train_accuracy, self.seen, self.early = (
            BinaryAccuracy(),
            torchmetrics.SumMetric(),
            torchmetrics.SumMetric(),
        )
        self.tokens, self.best = torchmetrics.SumMetric(), torchmetrics.MaxMetric()
        self.of_three_steps, self.own = BinaryAccuracy(), type("Metric", (torch.nn.Module,), {})()

    def training_step(self, batch):
        self.tokens.update(16), self.train_accuracy.update(batch[1] > 0, batch[1] > 1)
        self.of_three_steps.update(batch[1] > 0, batch[1] > 1)
        if self.global_step % 3 == 2:
            self.log("of three steps", self.of_three_steps.compute())
            self.of_three_steps.reset()
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log_dict({"tokens": self.tokens.compute(), "train accuracy": self.train_accuracy.compute()})  # accuracy
        if self.is_right:
            self.train_accuracy.reset()

    def validation_step(self, batch, index):
        pair = batch[1] > 0, batch[1] > 1
        self.log("f1", self.f1(*pair), on_step=self.is_right, on_epoch=not self.is_right)  # f1
        self.log("accuracy", self.accuracy(*pair))  # the mean of the batches' is the epoch's
        if index == 0:
            self.early.reset()
        self.seen.update(16), self.early.update(16), self.best.update(index)

    def on_validation_epoch_end(self):
        self.log("seen", self.seen.compute())  # seen
        self.log_dict({"best": self.best.compute(), "early": self.early.compute()})
        if self.is_right:
            self.seen.reset()


@pytest.mark.parametrize("is_right", [True, False])
def test_a_mean_of_batches_and_a_metric_that_is_never_reset(here, is_right):
    with warnings.catch_warnings(record=True) as caught, XlaSafeWandbLogger(health=True) as logger:
        common.trainer(logger, max_epochs=3, num_sanity_val_steps=2).fit(Scored(is_right))
    found = [re.match("'(.*)', logged at (.*?), (is the mean|has the data)", one) for one in findings(read_run(here))]
    lines = {
        key: line_of("test_corrections_and_checks.py", key.split()[-1]) for key in ("f1", "seen", "train accuracy")
    }
    assert {one[1]: one[2] for one in found} == ({} if is_right else lines)
    at = {f"{one.filename}:{one.lineno}" for one in caught if "lightning_wandb_xla: " in str(one.message)}
    assert at == {one[2] for one in found}  # a warning points at the user's line


# Steps


def test_a_checkpoints_step_lasts_only_for_its_validation(here):
    class Pictured(common.Regression):
        def on_validation_epoch_end(self):
            self.logger.experiment.log({"picture": 1})

    saver = ModelCheckpoint("saved", "{step}", every_n_epochs=1, save_top_k=-1, save_on_train_epoch_end=True)
    common.trainer(False, max_epochs=2, callbacks=[saver], enable_checkpointing=True).fit(common.Regression())
    torch.save({key: value for key, value in torch.load("saved/step=8.ckpt").items() if key != "loops"}, "bare.ckpt")
    with XlaSafeWandbLogger() as logger:
        trainer = common.trainer(logger)
        for path in ("saved/step=4.ckpt", "bare.ckpt"):
            trainer.validate(Pictured(), ckpt_path=path, verbose=False)
        trainer.fit(common.Regression())
    run = read_run(here)
    assert [step for step, _ in run.series("val")] == [4, 8, 3] and run.series("picture") == [(4, 1), (8, 1)]
    assert run.series("tag") == common.tags(4)
