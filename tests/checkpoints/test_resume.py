import collections
import dataclasses
import os
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import common
import fsspec
import numpy as np
import pytest
import torch
import wandb
from harness import Job
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_runs
from lightning_wandb_xla.util.log import LoggingWarning

#: Format 1, as users have stored it. Every later release must read it.
ENTRY = {"version": 1, "id": "abc", "project": "p", "entity": "team"}


class Dying(common.Regression):
    def on_train_batch_start(self, batch, index):
        if self.global_step == 15:
            raise ValueError("boom")


def train(logger, model, ckpt_path=None, **settings):
    checkpoint = ModelCheckpoint("saved", every_n_train_steps=10, **settings)
    with logger:
        trainer = common.trainer(logger, max_epochs=5, callbacks=[checkpoint], enable_checkpointing=True)
        trainer.fit(model, ckpt_path=ckpt_path)


def test_one_script_serves_the_first_start_and_the_restart(online):
    with pytest.raises(ValueError, match="boom"):
        train(XlaSafeWandbLogger(resume_from_checkpoint="saved"), Dying())
    train(XlaSafeWandbLogger(resume_from_checkpoint="saved"), common.Regression(), next(Path("saved").iterdir()))
    (run,) = online.runs
    assert [tag for _, tag in run.series("tag")] == [100 * step for step in [*range(15), *range(10, 20)]]
    assert {step for step, _ in run.series("tag")} >= set(range(19))
    assert run.exit_code == 0 and "origin_run" not in run.config and "failed" not in run.tags
    assert run.summary.get("failure") is None


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_records_its_run_as_plain_data(here, weights_only):
    train(XlaSafeWandbLogger(id="abc", project="p", entity="team"), common.Regression(), save_weights_only=weights_only)
    (file,) = Path("saved").iterdir()
    assert torch.load(file, weights_only=True)["lightning_wandb_xla"] == ENTRY
    with zipfile.ZipFile(file) as archive:  # the key alone, so no class of ours is needed to load it
        assert archive.read(archive.namelist()[0]).count(b"lightning_wandb_xla") == 1


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def save(path, age=0, **entry):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(
        {"trap": Trap(), "state_dict": torch.nn.Linear(2, 2).state_dict(), "lightning_wandb_xla": ENTRY | entry}, path
    )
    os.utime(path, (1e9 - age, 1e9 - age))


def resumed(path, **kwargs):
    return XlaSafeWandbLogger(resume_from_checkpoint=path, eager=False, **kwargs)


def test_it_runs_no_code_and_reads_no_weights(here):
    save("whole.ckpt")
    with zipfile.ZipFile("whole.ckpt") as whole, zipfile.ZipFile("bare.ckpt", "w") as bare:
        bare.writestr("bare/data.pkl", whole.read("whole/data.pkl"))
    logger = resumed("bare.ckpt")
    assert (logger.version, logger.name) == ("abc", "p") and not Path("sprung").exists()


def test_a_folder_means_its_newest_checkpoint_local_or_remote(here):
    save("all/z.ckpt", age=5, id="old")
    save("all/deep/a.ckpt", id="new", version=2, later_field=1)
    assert resumed("all").version == "new"
    save("all/sharded.ckpt/meta.pt", age=-5, id="sharded")
    assert resumed(Path("all")).version == "sharded"
    fsspec.filesystem("memory").put("all/z.ckpt", "/resume/z.ckpt")
    assert resumed("memory://resume").version == "old"
    assert resumed("memory://nothing").version is None


def test_a_corrupt_file_or_a_clash_is_a_clear_error(here):
    save("a.ckpt")
    with pytest.raises(ValueError, match="id='other' clashes.*belongs to id 'abc'. Remove one"):
        resumed("a.ckpt", id="other")
    assert resumed("a.ckpt", id="abc").version == "abc"
    os.truncate("a.ckpt", 100)
    with pytest.raises(ValueError, match="a.ckpt is corrupt.*Remove it"):
        resumed("a.ckpt")


def test_in_a_folder_a_file_that_was_cut_short_gives_way_to_the_next_newest(here):
    for age, name in enumerate(("newest.pt", "newer.ckpt", "whole.ckpt")):
        save(f"all/{name}", id=name)
        if age < 2:
            os.truncate(f"all/{name}", 500)
        os.utime(f"all/{name}", (1e9 - age, 1e9 - age))
    with pytest.warns(LoggingWarning, match="is corrupt.*next newest") as caught:
        assert resumed("all").version == "whole.ckpt" and len(caught) == 2
        os.truncate("all/whole.ckpt", 0)
        assert resumed("all").version is None


def test_a_checkpoint_that_cannot_be_reached_starts_no_new_run(here, monkeypatch):
    save("all/a.ckpt")
    monkeypatch.setattr(type(fsspec.filesystem("file")), "open", mock.Mock(side_effect=TimeoutError))
    with pytest.raises(TimeoutError):
        resumed("all")


def test_a_checkpoint_that_names_no_run_starts_a_new_one(here, capsys):
    torch.save({"epoch": 1}, "a.ckpt")
    assert resumed("a.ckpt").version is None
    assert "a.ckpt names no W&B run, so a new run starts" in capsys.readouterr().err


def test_another_runs_checkpoint_is_recorded_as_the_origin(here, capsys):
    train(XlaSafeWandbLogger(id="first", project="p"), common.Regression())
    shutil.move(next(Path("saved").iterdir()), "from.ckpt")
    train(XlaSafeWandbLogger(save_dir="second"), common.Regression(), "from.ckpt")
    assert read_runs("second")[0].config["origin_run"] == {
        "id": "first",
        "project": "p",
        "entity": None,
        "global_step": 20,
    }
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "to continue that run" in line)
    assert "resume_from_checkpoint='from.ckpt'" in line


def log(steps, **kwargs):
    with XlaSafeWandbLogger(**kwargs) as logger:
        for step, tag in common.tags(steps):
            logger.log_metrics({"tag": tag}, step)


def test_wandbs_own_ways_to_continue_a_run(online):
    log(5, id="a")
    log([5], id="a", resume="must")
    assert online.runs[0].series("tag") == common.tags(6)
    log([3, 4], resume_from="a?_step=2")
    assert online.runs[0].series("tag") == common.tags(5)
    log([2], fork_from="a?_step=1")
    assert [row["_step"] for row in online.runs[1].history] == [2] and len(online.runs) == 2
    with pytest.raises(wandb.errors.UsageError, match="already exists"):
        log([6], id="a", resume="never")


@pytest.mark.xla
@pytest.mark.slow
def test_a_restart_on_a_pod_continues_the_run(tmp_path, server):
    arguments = ["--setup", "tpu", "--checkpoint-every", 2, "--logger", '{"resume_from_checkpoint": "lightning_logs"}']
    pod = {"layout": "1x2", "hosts": 2, "first_core": 2, "env": server.env}
    Job(tmp_path, "fit.py", *arguments, "--fault", "raise", "--at", 3, "--core", 2, **pod).wait(1)
    assert [run.exit_code for run in server.runs] == [1]
    Job(tmp_path, "fit.py", *arguments, **pod).wait()
    (run,) = server.runs
    assert run.series("tag") == common.tags(3) + common.tags(4) and run.exit_code == 0


class Outer:
    @dataclasses.dataclass
    class Config:
        width: int = 4


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_any_good_checkpoint_is_read(here, is_zip, protocol):
    odd = [Outer.Config(), collections.OrderedDict(a=1), {1}, collections.deque([1]), np.ones(2), Path("p"), Trap()]
    checkpoint = {"hyper_parameters": odd, "weights": torch.ones(2), "lightning_wandb_xla": ENTRY}
    torch.save(checkpoint, "a.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    os.symlink("deleted.ckpt", "last.ckpt")
    assert resumed(".").version == "abc" and not Path("sprung").exists()
    assert resumed("last.ckpt").version is None


# Fabric


@pytest.mark.parametrize("name", ["last.ckpt", "step-1/model.pth", "step-1"])
def test_a_fabric_script_serves_the_first_start_and_the_restart(online, name):
    for attempt in range(2):
        with XlaSafeWandbLogger(resume_from_checkpoint="saved") as logger:
            fabric = common.L.Fabric(accelerator="cpu", devices=1, loggers=logger)
            state = {"model": fabric.setup_module(torch.nn.Linear(2, 1)), "step": 0}
            if attempt:
                assert fabric.load(f"saved/{name}", state, strict=True) == {}
            fabric.log("tag", 100.0 * state["step"], state["step"])
            state["step"] += 1
            fabric.save(f"saved/{name}", state, filter={"model": lambda key, value: True})
            assert list(state) == ["model", "step"]
        torch.save(torch.ones(2), "saved/newer data.pt"), Path("saved/notes").write_text("newer too")
    (run,) = online.runs
    assert run.series("tag") == common.tags(2)
    saved = torch.load(f"saved/{name}", weights_only=True)
    assert list(saved) == ["model", "step"]
    assert saved.lightning_wandb_xla == {"version": 2, "id": run.id, "project": run.project, "entity": run.entity}


def test_a_bare_state_dict_still_loads_and_other_files_get_no_entry(here):
    with XlaSafeWandbLogger() as logger:
        fabric, model = common.L.Fabric(accelerator="cpu", devices=1, loggers=logger), torch.nn.Linear(2, 1)
        for state in (model.state_dict(), dict(model.state_dict())):
            fabric.save("bare.pt", state)
            model.load_state_dict(torch.load("bare.pt"), strict=True)
        common.L.Fabric(accelerator="cpu", devices=1).save("other.pt", {"model": model})
        torch.save({}, "plain.pt")
    assert type(torch.load("other.pt")) is type(torch.load("plain.pt")) is dict
    assert resumed("bare.pt").version == logger.version


@pytest.mark.xla
@pytest.mark.slow
def test_xla_fsdps_shards_name_the_run_on_each_hosts_own_disk(tmp_path, server):
    for first_core in (0, 2):
        Job(tmp_path, "sharded_on_xla.py", layout="1x2", hosts=2, first_core=first_core, env=server.env).wait()
    assert [run.series("tag") for run in server.runs] == [common.tags(1) * 2]
