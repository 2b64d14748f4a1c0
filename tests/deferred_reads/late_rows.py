"""When rows arrive, and what waiting for them costs. XLA reuses no buffer here, so only a read can stall the host."""

import inspect
import threading
import tracemalloc

import lightning as L
import torch
import torch_xla
from common import note
from internals import session_of
from one_xla_device import counters

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.testing.emulator import host_call
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.xla import reads

sent, add = [], RunClient.add
RunClient.add = lambda client, row: (sent.append(row.data.get("value")), add(client, row))
device_may_go_on = threading.Event()


def slow_device(step, inputs):
    note("the device", was_let_go=device_may_go_on.wait(60))
    return inputs


def never_waits_for_the_last_steps(logger):
    """The device is held in its first step, while the host logs and syncs until that row is due."""
    for step in range(reads.LAG + 1):
        value = torch.tensor([step + 2.0]).to("xla")
        (value,) = host_call.call("slow", slow_device, step, [value], [((1,), torch.float32)])
        torch_xla.sync()
        logger.log_metrics({"value": value}, step)
    device_may_go_on.set()
    torch_xla.sync()
    session_of(logger).sender.flush()
    note("due", sent=list(sent))


def eager(logger):
    torch_xla.experimental.eager_mode(True)
    total = torch.tensor(2.0).to("xla")
    for step in range(3):
        logger.log_metrics({"value": total}, step)
        total += 2
    session_of(logger).sender.flush()
    note("eager", sent=list(sent))
    torch_xla.experimental.eager_mode(False)


def now_and_then(logger):
    """A pending loss that the script holds anyway, at some steps only."""
    weight, compiles = torch.ones(3).to("xla") * 2, []
    for step in range(6):
        loss = (weight * weight).sum()
        if step in (3, 5):
            logger.log_metrics({"value": loss.detach()}, step)
        weight -= 0.25 * weight
        before = counters()["compiles"]
        torch_xla.sync()
        compiles.append(counters()["compiles"] - before)
    note("now and then", compiles=compiles)


def one_tensor_under_two_keys(logger):
    """First computed, and then pending in a loop with no sync."""
    a, b = (torch.tensor(value).to("xla") for value in (2.0, 3.0))
    for is_pending in (False, True):
        for index in (0, 1, 0):
            pair = (a.neg(), b.neg()) if is_pending else (a, b)
            logger.log_metrics({"a": pair[0], "either": pair[index], "b": pair[1]})
            if not is_pending:
                torch_xla.sync()
    note("upstream", stacks=[torch.stack(parts).neg().tolist() for parts in ([a, a, b], [a, b, b])])


def thousands_without_a_sync(logger):
    value, held = torch.tensor(2.5).to("xla"), []
    torch_xla.sync()
    tracemalloc.start()
    for _ in range(2):
        for step in range(10 * reads.MOST_HELD):
            logger.log_metrics({"value": value}, step)
        logger.finalize("success")
        count = len(sent)
        sent.clear()
        held.append((count, tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    note("thousands", held=held)


def handler_in_a_sync(logger):
    """A signal's handler runs as the native sync returns, before we have taken our values back."""
    for step, handler in enumerate((torch_xla.sync, logger.finish)):
        logger.log_metrics({"value": (value := torch.tensor([step + 2.0]).to("xla") * 2)}, step)
        with reads.of_this_rank().around_sync(is_of_all=True):
            inspect.unwrap(torch_xla._XLAC._xla_step_marker)(str(value.device), [], wait=False)
            handler()


def compiled(logger):
    fabric = L.Fabric(accelerator="tpu", devices=1, loggers=logger)
    fabric.launch()

    @torch.compile(backend="openxla")
    def train(weight, step):
        fabric.log("value", (weight * 2).sum(), step)
        logger.log_metrics({"direct": weight.sum()}, step)
        return weight + 2

    weight = torch.ones(1).to("xla")
    for step in range(3):
        weight = train(weight, step)
        torch_xla.sync()


if __name__ == "__main__":
    reads.MOST_HELD = 100
    SCENARIOS = (never_waits_for_the_last_steps, eager, now_and_then, thousands_without_a_sync)
    for scenario in (*SCENARIOS, one_tensor_under_two_keys, handler_in_a_sync, compiled):
        timeouts.idle_read = 1000
        sent.clear()
        with XlaSafeWandbLogger(save_dir=scenario.__name__) as logger:
            scenario(logger)
