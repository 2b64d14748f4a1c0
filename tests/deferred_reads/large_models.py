"""Graphs that do not compile, steps that take long, and steps that log much. XLA reuses no buffer here."""

import gc
import sys
import threading

import common
import lightning as L
import torch
import torch_xla
from common import note
from late_rows import sent
from one_xla_device import counters

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing.emulator import host_call
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.watch import histogram_xla
from lightning_wandb_xla.xla import api, reads


def too_large(x):
    """It fails to compile, which is how a TPU says that a model does not fit."""
    return torch_xla._XLAC._xla_custom_call([x], "out_of_hbm", [list(x.shape)], [x.dtype], False, "", 1, {})[0]


def train(logger, steps, fails_at=None, watches=False, calls=1):
    fabric, model = L.Fabric(accelerator="tpu", devices=1, loggers=logger), torch.nn.Linear(4, 1).to("xla")
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    if watches:
        logger.watch(model, "all", 1, log_graph=False)
    for step in steps:
        before = counters()
        optimizer.zero_grad()
        x = torch.ones(4).to(fabric.device)
        loss = model(too_large(x) if step == fails_at else x).square().mean()
        for call in range(calls):
            fabric.log(f"loss{call}", loss + call, step)
        fabric.backward(loss)
        optimizer.step()
        for call in range(calls - 1):
            fabric.log(f"after{call}", loss, step)
        torch_xla._XLAC._xla_wait_device_ops([])
    return {name: count - before[name] for name, count in counters().items()}


def failed_compile(logger):
    try:
        train(logger, range(3), fails_at=2, watches=True)
    except ValueError as error:
        note("failed compile", error=error)
    gc.collect()
    train(logger, range(3, 6))


class TooLarge(common.Regression):
    def training_step(self, batch, index):
        self.log("loss", loss := self.loss([too_large(batch[0]) if index == 2 else batch[0], batch[1]]))
        return loss


def failed_compile_in_a_trainer(logger):
    try:
        common.trainer(logger, "tpu1").fit(TooLarge())
    except RuntimeError as error:  # Lightning's teardown cannot move the model back, with any logger
        note("in a trainer", error=error.__context__)


def only_watch_fails(logger):
    compute, histogram_xla.compute = histogram_xla.compute, lambda tensors, shards: too_large(tensors[0])
    train(logger, range(3), watches=True)
    histogram_xla.compute = compute


def many_calls(logger):
    note("many calls", **train(logger, range(8), calls=50))


def idle_with_a_pending_value(logger):
    computed = torch.tensor(2.0).to("xla") * 3
    torch_xla.sync(wait=True)
    before, idled, original = counters(), threading.Semaphore(0), reads.DeferredReads._read_what_is_ready
    reads.DeferredReads._read_what_is_ready = lambda self: (original(self), idled.release())
    timeouts.idle_read = timeouts.tick = 0.05
    logger.log_metrics({"value": computed}, 0)
    logger.log_metrics({"value": computed + 2}, 1)
    assert idled.acquire(timeout=60) and idled.acquire(timeout=60)
    common.wait_until(lambda: sent, "the computed value did not come")
    note("idle", sent=list(sent), executions=counters()["executions"] - before["executions"])


def long_step(logger):
    """The device is held in a step, and the background thread waits for that step's value."""
    device_may_go_on, is_reading, read = threading.Event(), threading.Event(), api.read
    api.read = lambda tensors, **kwargs: (tensors and is_reading.set(), read(tensors, **kwargs))[1]

    def slow_device(step, inputs):
        note("the device", was_let_go=device_may_go_on.wait(60))
        return inputs

    (value,) = host_call.call("slow", slow_device, 0, [torch.tensor([2.0]).to("xla")], [((1,), torch.float32)])
    torch_xla.sync()
    timeouts.idle_read = timeouts.tick = 0.05
    logger.log_metrics({"value": value}, 0)
    assert is_reading.wait(60)
    logger.log_metrics({"value": (later := value * 2)}, 1)
    torch_xla.sync()
    device_may_go_on.set()
    return later


for name in sys.argv[1:]:
    timeouts.idle_read = 1000
    sent.clear()
    with XlaSafeWandbLogger(save_dir=name) as logger:
        globals()[name](logger)
