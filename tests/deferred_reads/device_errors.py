"""A graph fails for want of memory, at each moment at which we could take its error."""

import contextlib
import resource

import common
import torch
import torch_xla
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.xla import reads

resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))  # so that the request fails, whatever the machine overcommits
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
timeouts.idle_read = timeouts.tick = 0.1


def too_large(value):
    return value.detach().expand(2**22, 2**22) + 1


def fail_while_the_background_reads(logger):
    """The background thread comes to the device after the failing graph, and before the training thread's next wait."""
    value = torch.ones((), device="xla") * 2
    torch_xla.sync()
    with reads.of_this_rank()._device_lock:
        logger.log_metrics({"a": value}, 0)
        large, small = too_large(value), value + 1
        torch_xla.sync()
    common.wait_until(lambda: reads.of_this_rank()._errors, "the background thread did not take the error")
    with reads.of_this_rank()._device_lock:  # it holds that until it has also hooked the script's reads
        del large
    return small


def then_read(logger):
    fail_while_the_background_reads(logger).item()


def then_read_for_inference(logger):
    small = fail_while_the_background_reads(logger)
    with torch.inference_mode():
        small.cpu()


def then_synced(logger):
    kept = fail_while_the_background_reads(logger) + 1
    torch_xla.sync()
    return kept


def then_saved(logger):
    torch_xla.core.xla_model.save({"small": fail_while_the_background_reads(logger)}, "saved.pt")


def then_watched(logger):
    logger.watch(model := torch.nn.Linear(2, 1).to("xla"), "parameters", 1)
    fail_while_the_background_reads(logger)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch_xla.sync()
    note("went on")


def then_trained_on(logger):
    """The script's tensors are computed from buffers that were never filled. A read of one must not segfault."""
    later = fail_while_the_background_reads(logger) + 1
    try:
        torch_xla.sync()
    finally:
        with contextlib.suppress(RuntimeError):
            later.cpu()


def then_finished(logger):
    fail_while_the_background_reads(logger)


def just_logged(logger):
    large = too_large(value := torch.ones((), device="xla") * 3)
    torch_xla.sync()
    logger.log_metrics({"a": value}, 0)
    return large


def caught_and_retried(logger):
    """As a search for the batch size does. What we hold of the failed graph must not fail the next."""
    large = too_large(value := torch.ones((), device="xla") * 3)
    torch_xla.sync()
    logger.log_metrics({"a": value + 2}, 0)
    try:
        value.item()
    except RuntimeError:
        del large, value
        logger.log_metrics({"a": torch.ones((), device="xla") * 5}, 1)
        torch_xla.sync()
        raise


def watched(logger):
    logger.watch(model := torch.nn.Linear(2, 1).to("xla"), "all", 1)
    (loss := model(torch.ones(2, device="xla")).sum()).backward()
    with reads.of_this_rank()._device_lock:  # or the background thread may read all before the graph that fails
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        large = too_large(loss)
        torch_xla.sync()
    return large


def last_graph(logger):
    logger.log_metrics({"a": too_large(torch.ones((), device="xla") * 4)}, 0)
    logger.finish()


SCENARIOS = (then_read, then_read_for_inference, then_synced, then_finished, just_logged, caught_and_retried)
for scenario in (*SCENARIOS, then_saved, then_watched, then_trained_on, watched, last_graph):
    name = scenario.__name__.replace("_", " ")
    try:
        with XlaSafeWandbLogger(save_dir=name) as logger:
            scenario(logger)
    except RuntimeError as error:
        note(name, error=str(error))
note("afterwards", value=(torch.ones((), device="xla") * 6).item())
