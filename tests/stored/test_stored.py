"""Pickles and checkpoints: today's, and those that the ``make_format*.py`` scripts wrote with earlier releases.

The second script wrote the files of release 0.3.0 too, and ``make_fabric_file.py`` those of Fabric.
"""

import gc
import pickle
import pickletools
import signal
from unittest import mock

import pytest
import torch
import wandb
from harness import ROOT, Job
from internals import session_of
from lightning import Fabric

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.session import stored
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.testing import read_run

STORED = ROOT / "tests/stored"


@pytest.fixture(params=["format1", "format2", "release-0.3.0"])
def version(request, monkeypatch, tmp_path):
    """The files name shared folders, in which an earlier test run may have left word that the run is finished."""
    monkeypatch.setattr(stored, "Session", lambda key, path: Session(key, str(tmp_path / "shared" / key)))
    return request.param


def load(version, name):
    gc.collect()  # or it may join an earlier test's copy, which is finished
    return pickle.loads((STORED / f"{version}-{name}.pickle").read_bytes())


def old_logger(version):
    gc.collect()
    return torch.load(STORED / f"{version}.ckpt", weights_only=False)["hyper_parameters"]["run_logger"]


def test_a_checkpoint_of_an_earlier_release_opens_whole(here, version):
    checkpoint = torch.load(STORED / f"{version}.ckpt", weights_only=False)
    assert checkpoint["lightning_wandb_xla"] == {"version": 1, "id": "old", "project": "p", "entity": "team"}
    first = checkpoint["hyper_parameters"]["run_logger"]
    for logger in (first, pickle.loads(pickle.dumps(first))):
        assert (logger.version, logger.name, logger._prefix) == ("old", "p", "pre")
        run = logger.experiment
        assert (run.id, run.name, run.entity) == ("old", "the-name", "team")
        assert dict(run.config) == (
            {"seed": 7} if version == "format1" else {}
        )  # format 2 stores no config of an open run
        assert session_of(logger).options.per_core
    assert XlaSafeWandbLogger(resume_from_checkpoint=STORED / f"{version}.ckpt", eager=False).version == "old"


def test_a_finished_logger_and_its_stand_in_of_an_earlier_release(here, version):
    logger, run, *configs = load(version, "finished")
    assert [dict(config) for config in configs] == [{"seed": 7}] * (version != "format1")
    assert logger.version == run.id == "old" and run is logger.experiment


def test_a_watch_of_an_earlier_release_is_kept(here, version):
    kept = []  # a watch does not keep its model alive
    with mock.patch.object(torch.nn.Linear, "__setstate__", lambda model, state: kept.append(model)):
        logger = old_logger(version)
    (watcher,) = session_of(logger).watches().of_this_rank()
    assert watcher.model in kept and (watcher.settings.kinds, watcher.settings.freq) == (("gradients", "parameters"), 5)


def test_a_logger_of_an_earlier_release_that_has_no_run_yet_creates_it(here, version):
    with load(version, "lazy") as logger:
        logger._wandb_init["dir"] = str(here)
        logger.log_metrics({"after": 4}, 1)
    run = read_run(here)
    assert (run.id, run.project, run.tags, run.config, run.exit_code) == (
        "lazy",
        "p",
        ["t"],
        {"seed": 7, "early": 1},
        0,
    )
    assert (run.series("before"), run.series("after"), run.summary["best"]) == ([(0, 3)], [(1, 4)], 2)


def test_a_tracker_of_an_earlier_release(here, version):
    tracker = load(version, "tracker")
    tracker.log({"a": 1}, step=3)
    tracker.finish()
    assert (read_run(here).id, read_run(here).series("a", "_step")) == ("tracker", [(3, 1)])


def test_an_unpickled_logger_has_no_effect_until_it_is_used(here, version):
    before = signal.getsignal(signal.SIGTERM), wandb.init
    kept = old_logger(version)
    assert kept.version == "old" and (signal.getsignal(signal.SIGTERM), wandb.init) == before
    with pytest.raises(RuntimeError, match="pass id='old'"):
        kept.log_metrics({"a": 0})
    with XlaSafeWandbLogger(id="old") as logger:
        logger.log_metrics({"a": 1}, 0)
    assert read_run(here).series("a") == [(0, 1)]


def test_a_pickle_is_small_and_names_one_function_of_ours(here):
    with XlaSafeWandbLogger(config={f"key{i}": "x" * 100 for i in range(1500)}, notes="n" * 5000) as logger:
        data = pickle.dumps(logger)
        assert pickle.loads(data)._wandb_init["config"] == logger._wandb_init["config"]
    names = [argument for code, argument, _ in pickletools.genops(pickle.dumps(logger, 2)) if code.name == "GLOBAL"]
    assert names == ["lightning_wandb_xla.logger XlaSafeWandbLogger", "lightning_wandb_xla.session.stored restore"]
    assert len(data) < 2000


@pytest.mark.slow
def test_a_spawned_rank_reads_a_config_that_no_pickle_held(tmp_path):
    job = Job(tmp_path, "big_config.py").wait()
    assert [note["size"] for note in job.notes("rank")] == [9_000_000] * 4 and job.note("pickle")["size"] < 2000


def test_a_later_format_names_the_cure():
    with pytest.raises(ValueError, match="format 3.*Upgrade"):
        stored.restore({"version": 3})


def test_todays_pickle_has_the_keys_of_its_format(here):
    """They are the names of fields, so a field that is renamed fails here."""
    with XlaSafeWandbLogger() as logger:
        _, (today,) = stored._reduce(session_of(logger))
        config = pickle.dumps(wandb.config, 2)
    with mock.patch.object(stored, "restore", side_effect=lambda data: old.append(data) or 1 / 0):
        old = []
        with pytest.raises(ZeroDivisionError):
            load("release-0.3.0", "finished")
    assert today.keys() == old[0].keys() and b"lightning_wandb_xla.upstream.wandb_config\ncopy_of" in config
    assert all(today[part].keys() == old[0][part].keys() for part in ("features", "handle", "buffer"))


@pytest.mark.parametrize("name", ["upstream.wandb_config.copy_of", "run.handle.Handle", "metrics.watch.Watch"])
def test_an_old_name_is_found_in_a_process_that_has_not_imported_the_package(tmp_path, name):
    module, _, attribute = name.rpartition(".")
    script = f"import pickle; print(pickle.loads(b'clightning_wandb_xla.{module}\\n{attribute}\\n.'))"
    assert Job(tmp_path, script, prefix=["-c"]).wait().output.startswith(("<function copy_of", "<class"))


@pytest.mark.parametrize("name", ["release-0.3.0-fabric.pt", "release-0.4.0-fabric.pt"])
def test_a_file_from_fabric_save_resumes_and_loads(here, name):
    with XlaSafeWandbLogger(resume_from_checkpoint=STORED / name) as logger:
        state = {"model": torch.nn.Linear(2, 1), "step": 0}
        assert Fabric(accelerator="cpu", devices=1, loggers=logger).load(STORED / name, state) == {}
        assert (logger.version, logger.name, state["step"]) == ("old", "p", 3)
