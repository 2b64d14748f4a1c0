"""What ``loop`` tells its listeners, and what it leaves behind."""

import gc
import os
import sys
import threading

import common
import pytest
import torch
from torch.optim import optimizer as optimizers

from lightning_wandb_xla import XlaSafeWandbLogger, loop


class Timer(loop.StepTimer):
    follows_loop = True


@pytest.fixture
def listen():
    listeners = []
    yield lambda listener: listeners.append(listener) or loop.listen(listener) or listener
    for listener in listeners:
        loop.forget(listener)


def train(steps):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for batch in torch.utils.data.DataLoader(common.X[:steps]):
        model(batch).sum().backward()
        optimizer.step()


def installed():
    found = [torch.autograd.backward, torch.utils.data.dataloader._BaseDataLoaderIter.__next__]
    if "torch_xla" in sys.modules:
        found.append(sys.modules["torch_xla"]._XLAC._xla_step_marker)
    return found


def test_a_listener_that_wants_only_steps_gets_no_patch(listen):
    before, timer = installed(), listen(loop.StepTimer())
    train(3)
    loop.tell("on_resume", 100)
    assert (installed(), timer.step, timer.position, timer.timed_steps) == (before, 3, 3, 2)
    assert timer.take_step_time() > 0 and timer.take_step_time() is None


def test_a_listener_follows_its_own_thread_alone(listen):
    timer = listen(Timer())
    loop.tell("on_resume", 10)
    other = threading.Thread(target=train, args=(5,))
    other.start(), other.join()
    train(2)
    assert (timer.step, timer.timed_steps) == (12, 2) and timer.lead_time >= 0
    assert timer.position == 3 * 2 + 1  # the last is the loader's end


def test_a_forked_child_keeps_only_the_listeners_that_ask_for_it(listen):
    class Survivor(loop.StepTimer):
        survives_fork = True

    before, timer, survivor = installed(), listen(Timer()), listen(Survivor())
    pid = os.fork()
    if pid == 0:
        torch.optim.SGD([torch.zeros(1)]).step()
        os._exit((timer.step, survivor.step, installed()) != (0, 1, before))
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("first", [0, 1])
def test_overlapping_loggers_leave_nothing_behind(here, first):
    """On threads, so that both follow a rank at once. Either may be the first to end."""

    def state():
        hooks = [len(optimizers._global_optimizer_pre_hooks), len(optimizers._global_optimizer_post_hooks)]
        return installed(), hooks, [vars(stream).get("write") for stream in (sys.stdout, sys.stderr)]

    def trial(name, has_begun, may_end):
        with XlaSafeWandbLogger(save_dir=name, health=True, stall_timeout=600, settings={"console": "off"}) as logger:
            common.L.Fabric(accelerator="cpu", loggers=logger).setup(torch.nn.Linear(1, 1))
            has_begun.set()
            may_end.wait(60)

    common.trainer(False)  # which imports torch-xla, if that is installed
    gc.collect()  # an earlier test's watch of DTensors listens for as long as its model lives
    before, trials = state(), []
    for name in "ab":
        has_begun, may_end = threading.Event(), threading.Event()
        trials.append((threading.Thread(target=trial, args=(name, has_begun, may_end)), may_end))
        trials[-1][0].start()
        assert has_begun.wait(60)
    for thread, may_end in (trials[first], trials[1 - first]):
        assert all(now != was for part in zip(state(), before, strict=True) for now, was in zip(*part, strict=True))
        may_end.set()
        thread.join()
    assert state() == before
