"""A graph fails for want of memory, at each moment at which our reading thread could take its error."""

import resource
import threading

import torch
import torch_xla
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger

resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))  # so that the request fails, whatever the machine overcommits
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def too_large(value):
    return value.detach().expand(2**22, 2**22) + 1


def being_read(logger):
    """The reader comes to the device after the failing graph, and before the training thread's next wait."""
    sender = logger._session.parts.sender
    sender.put((gate := threading.Event()).wait, rows=0)
    value = torch.ones((), device="xla") * 2
    torch_xla.sync()
    logger.log_metrics({"a": value}, 0)
    large = too_large(value)
    try:
        torch_xla.sync()
    finally:
        gate.set()
        sender.flush()
    return large


def just_logged(logger):
    large = too_large(value := torch.ones((), device="xla") * 3)
    torch_xla.sync()
    logger.log_metrics({"a": value}, 0)
    return large


def watched(logger):
    logger.watch(model := torch.nn.Linear(2, 1).to("xla"), "all", 1)
    (loss := model(torch.ones(2, device="xla")).sum()).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    large = too_large(loss)
    torch_xla.sync()
    return large


def last_graph(logger):
    large = too_large(value := torch.ones((), device="xla") * 4)
    logger.log_metrics({"a": value}, 0)
    logger.finish()
    return large


for scenario in (being_read, just_logged, watched, last_graph):
    name = scenario.__name__.replace("_", " ")
    try:
        with XlaSafeWandbLogger(save_dir=name) as logger:
            scenario(logger)
    except RuntimeError as error:
        note(name, error=str(error))
note("afterwards", value=(torch.ones((), device="xla") * 6).item())
