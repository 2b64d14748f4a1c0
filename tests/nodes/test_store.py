"""What goes through a real ``TCPStore``, and what happens when that stops or goes."""

import datetime
import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch.distributed as dist
from harness import free_port, until

from lightning_wandb_xla.job import discovery, outcome
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.log import LoggingWarning, WarningCache
from lightning_wandb_xla.util.timeouts import timeouts


def rank(number):
    return Rank(number, 64, 0, number, has_other_hosts=True)


def host(parent, name):
    (parent / str(name)).mkdir()
    return Job(str(parent / str(name)), WarningCache())


def lines(job):
    return [cause.line for cause in job.outcome().failures]


def use(monkeypatch, store, world_size=2):
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: world_size)


@pytest.fixture
def store(monkeypatch):
    use(monkeypatch, store := dist.PrefixStore("group", dist.TCPStore("127.0.0.1", 0, is_master=True)))
    return store


@pytest.fixture
def spy(store, monkeypatch):
    """Sees what goes through the connections that are cloned from the default one, which itself allows nothing else."""
    own = mock.Mock(wraps=store)
    use(monkeypatch, mock.Mock(spec=["clone"], clone=lambda: own))
    return own


def test_a_rank_sends_only_news_and_never_reads(spy, tmp_path, monkeypatch):
    main, other = host(tmp_path, 0), host(tmp_path, 5)
    other.update(rank(5), running=True)
    other.sync(rank(5), blocking=True)
    assert spy.mock_calls == []
    for step in (1, 1, 1, 2):
        other.set_fact(rank(5), "step", step)
        other.sync(rank(5), blocking=True)
    assert [call[0] for call in spy.mock_calls] == ["set", "append", "set"]
    main.sync(rank(0), blocking=True)
    (status,) = main.statuses().values()
    assert (status.rank, status.running, status.facts) == (rank(5), True, {"step": 2})
    monkeypatch.setattr(timeouts, "remote_status", 0)
    assert main.statuses() == {}


def test_only_the_first_few_errors_are_read_and_a_later_stage_has_none(store, tmp_path):
    for number in range(30, 0, -1):
        own = host(tmp_path, number)
        own.add_cause(rank(number), Cause(outcome.ERROR, f"core {number}"))
        assert lines(own)[0] == "core 30"
    main = host(tmp_path, 0)
    for expected in (["core 30", "core 29", "core 28", "core 27"], []):
        main.sync(rank(0), blocking=True)
        assert lines(main) == expected
        main.clear_causes()
    main.mirror.begin_stage("next")
    main.sync(rank(0), blocking=True)
    assert lines(main) == []


def test_what_is_told_late_of_one_stage_does_not_fail_the_next(store, tmp_path):
    main = host(tmp_path, 0)
    host(tmp_path, 1).add_cause(rank(1), Cause(outcome.ERROR, "late"))
    main.sync(rank(0), blocking=True)
    assert lines(main) == ["late"]
    assert lines(Job(str(main.folder.path), WarningCache())) == lines(main) == ["late"]  # as in a forked child
    main.mirror.begin_stage("next"), main.mirror.forget_causes()
    main.sync(rank(0), blocking=True)
    assert lines(main) == []


def test_an_error_is_heard_after_many_ranks_sigterm_and_echoes(store, tmp_path):
    causes = [Cause(outcome.SIGTERM)] * 20 + [Cause(outcome.ECHO, "echo")] * 20 + [Cause(outcome.ERROR, "disk full")]
    for number, cause in enumerate(causes):
        (last := host(tmp_path, number)).add_cause(rank(number), cause)
    assert last.outcome() == ([causes[-1]], True, True)


@pytest.mark.parametrize(("node", "own_count"), [(1, "0"), (1, "1"), (0, "1")])
def test_after_a_restart_a_rank_gets_the_new_value_whatever_its_node_has_counted(store, monkeypatch, node, own_count):
    def put(count, value):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", count)
        discovery.put_in_store("stage-0", value)

    def take(count):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", count)
        return discovery.take_from_store("stage-0", Rank(1, 2, 0, node), 0)

    put("0", "old")
    assert node == 0 or take("0") == "old"  # on rank 0's host, it has died before it could ask
    assert take(own_count) is None
    put("1", "new")
    assert take(own_count) == "new"


def test_a_rank_that_joins_the_job_does_not_take_the_last_rounds_value(store, monkeypatch):
    """torchrun keeps its store and its restart count when a node joins."""
    discovery.put_in_store("stage-0", "old")
    use(monkeypatch, store, world_size=3)
    assert discovery.take_from_store("stage-0", Rank(2, 3, 0, 2), 0) is None
    discovery.put_in_store("stage-0", "new")
    assert discovery.take_from_store("stage-0", Rank(2, 3, 0, 2), 0) == "new"


def test_a_rank_tells_of_its_sibling_that_died(store, tmp_path):
    main, other = host(tmp_path, 0), host(tmp_path, 1)
    with subprocess.Popen(["true"]) as process:
        other.update(rank(3), running=True, pid=process.pid)
    other.add_cause(rank(2), Cause(outcome.SIGTERM))
    main.add_cause(rank(0), Cause(outcome.ECHO, "closed by peer"))
    assert (lines(main)[0], main.outcome().is_preempted) == ("core 3: its process died", False)


def test_closing_waits_for_the_thread_that_is_in_the_store_and_starts_no_other(store, spy, tmp_path, monkeypatch):
    main, is_closing = host(tmp_path, 0), threading.Event()
    host(tmp_path, 1).add_cause(rank(1), Cause(outcome.ERROR, "core 1"))
    spy.check.side_effect = lambda keys: is_closing.wait(60) and store.check(keys)
    monkeypatch.setattr(threads, "wait", lambda task, seconds: is_closing.set() or task.result(60))
    main.sync(rank(0), blocking=False)
    main.mirror.close()
    assert lines(main) == ["core 1"]
    spy.reset_mock()
    main.sync(rank(0), blocking=True), main.add_cause(rank(0), Cause(outcome.SIGTERM))
    assert spy.mock_calls == []


def test_a_store_that_stops_holds_up_no_one_for_long_and_one_that_goes_costs_one_warning(tmp_path, monkeypatch):
    port = free_port()
    script = (
        f"import time, torch.distributed as d; s = d.TCPStore('127.0.0.1', {port}, is_master=True); time.sleep(300)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as server:
        try:
            use(monkeypatch, dist.TCPStore("127.0.0.1", int(port), timeout=datetime.timedelta(seconds=100)))
            job = host(tmp_path, 1)
            job.sync(rank(1), blocking=True)
            monkeypatch.setattr(timeouts, "store", 0.1)
            server.send_signal(signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
            job.add_cause(rank(1), Cause(outcome.ERROR, "core 1"))  # it returns, or the test times out
            with pytest.warns(LoggingWarning, match="store has gone") as caught:
                server.kill()
                until(lambda: job.sync(rank(1), blocking=True) or not job.own_status(rank(1)).is_mirrored)
                job.mirror.close()
            assert len(caught) == 1 and lines(job) == ["core 1"]
        finally:
            server.kill()


def test_a_value_may_be_larger_than_the_store_takes_at_once(store):
    discovery.put_in_store("large", value := os.urandom(9 << 20).hex())
    assert discovery.take_from_store("large", Rank(1, 2, 0, 1), 0) == value
