"""What goes through a real ``TCPStore``, and what happens when that stops or goes."""

import datetime
import itertools
import os
import signal
import subprocess
import sys
import threading
import types
from unittest import mock

import pytest
import torch.distributed as dist
from harness import free_port, until

from lightning_wandb_xla import deadline
from lightning_wandb_xla.diagnosis import evidence
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.monitor import link, remote
from lightning_wandb_xla.features.monitor.beats import Beat, BeatFile
from lightning_wandb_xla.features.monitor.remote import Bulletin, Inbox, Outbox
from lightning_wandb_xla.job import failures, ledger, notes, outcome, sharing
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.ledger import Ledger
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.notices import LoggingWarning, Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.plan import Options, Plan
from lightning_wandb_xla.upstream import torch as upstream_torch
from lightning_wandb_xla.upstream.places import Frame


def core(ordinal):
    return Core(ordinal, 64, 0, ordinal, has_other_hosts=True)


def folder_in(parent, name):
    (parent / name).mkdir()
    return SharedFolder(str(parent / name))


def use(monkeypatch, store):
    monkeypatch.setattr(upstream_torch, "default_store", lambda: store)
    monkeypatch.setattr(upstream_torch, "in_process_group", lambda: True)


@pytest.fixture
def store(monkeypatch):
    use(monkeypatch, store := dist.PrefixStore("group", dist.TCPStore("127.0.0.1", 0, is_master=True)))
    return store


def test_a_core_sends_only_news_and_never_reads(store, tmp_path):
    outbox, inbox = Outbox(spy := mock.Mock(wraps=store), "s"), Inbox(store, "s", folder := folder_in(tmp_path, "0"))
    stack, seen = (Frame("/me/train.py", 3, "main"),), {"nonfinite": {"value": [1, 1, "loss", float("inf"), None]}}
    assert inbox.collect() and remote.sightings(folder) == []
    for _ in range(3):
        outbox.send(Bulletin(5, 1, 3, 0.25), stack, seen)
    assert [call[0] for call in spy.mock_calls] == ["set", "set", "set", "append"] and not inbox.collect()
    assert [(one.ordinal, one.place) for one in remote.sightings(folder)] == [(5, "train.py:3")]
    assert evidence.of_all_cores(folder) == {5: seen} and remote.beats(folder)[0].lead_time == 0.25
    outbox.send(Bulletin(5, 2, 4), (), seen)
    assert len(spy.mock_calls) == 5 and not inbox.collect() and remote.sightings(folder)[0].stack == ()
    with mock.patch.object(remote, "_FRESH", 0):
        assert remote.sightings(folder) == []
    outbox.send(Bulletin(5, has_ended=True))
    assert inbox.collect() and remote.beats(folder) == []


def test_only_the_first_few_errors_are_stored_and_a_later_stage_has_none(store, tmp_path):
    for ordinal in range(30, 0, -1):
        own = folder_in(tmp_path, str(ordinal))
        Ledger(own, Once()).tell(core(ordinal), Cause(outcome.ERROR, f"core {ordinal}"))
        assert failures.found(own)[0].line == "core 30"
    writer = Ledger(main := folder_in(tmp_path, "0"), Once())
    for stage, lines in (("", ["core 30", "core 29", "core 28", "core 27"]), ("", []), ("next", [])):
        writer.stage = stage
        writer.poll(core(0)), writer.wait()
        assert [cause.line for cause in failures.found(main)] == lines
        failures.clear(main)


def test_what_is_told_late_of_one_stage_does_not_fail_the_next(store, tmp_path):
    writer = Ledger(main := folder_in(tmp_path, "0"), Once())
    Ledger(folder_in(tmp_path, "1"), Once()).tell(core(1), Cause(outcome.ERROR, "late"))
    writer.poll(core(0)), writer.wait()
    assert failures.found(main)
    writer.begin("next")
    assert not failures.found(main)


def test_an_error_is_heard_after_many_ranks_sigterm_and_echoes(store, tmp_path):
    causes = [Cause(outcome.SIGTERM)] * 20 + [Cause(outcome.ECHO, "echo")] * 20 + [Cause(outcome.ERROR, "disk full")]
    for ordinal, cause in enumerate(causes):
        Ledger(last := folder_in(tmp_path, str(ordinal)), Once()).tell(core(ordinal), cause)
    assert failures.judge(last) == ([causes[-1]], True, True)


@pytest.mark.parametrize(("host", "own_count"), [(1, "0"), (1, "1"), (0, "1")])
def test_after_a_restart_a_rank_gets_the_new_message_whatever_its_node_has_counted(store, monkeypatch, host, own_count):
    def exchange(count, rank, stage=""):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", count)
        monkeypatch.setattr(sharing, "_exchanges", itertools.count())
        return sharing.exchange(sharing.Message(stage=stage), Core(rank, 2, 0, host * rank)).stage

    monkeypatch.setattr(sharing, "DEADLINE", 0)
    exchange("0", 0, "old")
    assert host == 0 or exchange("0", 1) == "old"  # on rank 0's host, it has died before it could ask
    assert exchange(own_count, 1) == ""
    exchange("1", 0, "new")
    assert exchange(own_count, 1) == "new"


def test_a_rank_tells_of_its_sibling_that_died(store, tmp_path):
    with subprocess.Popen(["true"]) as process:
        (other := folder_in(tmp_path, "1")).post(notes.RUNNING.of(3), process.pid)
    Ledger(other, Once()).tell(core(2), Cause(outcome.SIGTERM))
    Ledger(main := folder_in(tmp_path, "0"), Once()).tell(core(0), Cause(outcome.ECHO, "closed by peer"))
    judged = failures.judge(main)
    assert (judged.failures[0].line, judged.is_preempted) == ("core 3: its process died", False)


def test_closing_waits_for_the_thread_that_is_in_the_store_and_starts_no_other(store, tmp_path, monkeypatch):
    writer, is_closing = Ledger(main := folder_in(tmp_path, "0"), Once()), threading.Event()
    Ledger(folder_in(tmp_path, "1"), Once()).tell(core(1), Cause(outcome.ERROR, "core 1"))
    use(monkeypatch, spy := mock.Mock(wraps=store))
    spy.check.side_effect = lambda keys: is_closing.wait(60) and store.check(keys)
    monkeypatch.setattr(deadline, "wait", lambda task, seconds: is_closing.set() or task.result(60))
    writer.poll(core(0))
    writer.close()
    assert [cause.line for cause in failures.found(main)] == ["core 1"]
    spy.reset_mock()
    writer.poll(core(0)), writer.tell(core(0), Cause(outcome.SIGTERM)), writer.wait()
    assert spy.mock_calls == []


def test_a_store_that_stops_holds_up_no_one_for_long_and_one_that_goes_costs_one_warning(tmp_path, monkeypatch):
    port = free_port()
    script = (
        f"import time, torch.distributed as d; s = d.TCPStore('127.0.0.1', {port}, is_master=True); time.sleep(300)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as server:
        try:
            use(monkeypatch, store := dist.TCPStore("127.0.0.1", int(port), timeout=datetime.timedelta(seconds=100)))
            monkeypatch.setattr(ledger, "DEADLINE", 0.1), monkeypatch.setattr(link, "PERIOD", 0.01)
            folder, once = folder_in(tmp_path, "1"), Once()
            owner = types.SimpleNamespace(plan=Plan({}, Options(health=True)), folder=folder, once=once)
            owner.ledger, feature = Ledger(folder, once), link.LinkHosts(Channel(owner))
            (beat := BeatFile(folder.path, 1)).mend()
            feature.on_core_start(core(1))
            until(lambda: store.check([upstream_torch.store_key("/beats")]))
            server.send_signal(signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
            owner.ledger.tell(core(1), Cause(outcome.ERROR, "core 1"))  # it returns, or the test times out
            steps = iter(range(10_000))
            with pytest.warns(LoggingWarning, match="store has gone") as caught:
                server.kill()
                until(lambda: beat.write(Beat(1, 0, 0, 2, next(steps), 0, 0)) or not folder.has(notes.LINKED))
                feature.close()
            assert len(caught) == 1
        finally:
            server.kill()
