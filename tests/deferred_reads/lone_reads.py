"""Tensors that wait for a collective, in every kind of container and logging call. Both cores make the same calls."""

import collections
import dataclasses
import random
import sys

import common
import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import wandb
from common import note
from internals import session_of
from same_graphs import graphs

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.util.timeouts import timeouts

CASES = 60
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    inside: object


#: Each with the same thing as the run will hold it.
VIEWS = [
    (lambda x: x[1], lambda v: v[1]),
    (lambda x: x.sum(), sum),
    (lambda x: x.view(2, 2).t()[0, 1], lambda v: v[2]),
    (lambda x: x[1:3], lambda v: v[1:3]),
    (lambda x: x.detach()[3:].squeeze(), lambda v: v[3]),
]
CONTAINERS = [
    (lambda a, b: {"a": a, "b": b}, lambda a, b: {"a": a, "b": b}),
    (lambda a, b: collections.OrderedDict(a=a, b=b), lambda a, b: {"a": a, "b": b}),
    (lambda a, b: collections.defaultdict(list, a=a, b=b), lambda a, b: {"a": a, "b": b}),
    (lambda a, b: collections.ChainMap({"a": a}, {"b": b}), lambda a, b: {"a": a, "b": b}),
    (Pair, lambda a, b: [a, b]),
    (lambda a, b: collections.deque([a, b]), lambda a, b: [a, b]),
    (lambda a, b: [a, Box(b)], lambda a, b: [a, {"inside": b}]),
]


def nest(pick, tensor, values, depth):
    if depth == 0:
        view, plain = pick.choice(VIEWS)
        return view(tensor), plain(values)
    make, plain = pick.choice(CONTAINERS)
    (a, plain_a), (b, plain_b) = (nest(pick, tensor, values, pick.randrange(depth)) for _ in range(2))
    return make(a, b), plain(plain_a, plain_b)


def media(logger, kind, key, tensor):
    if kind == "image":
        logger.log_image(key, [tensor.view(1, 2, 2) / 1000], caption=["c"])
    elif kind == "table":
        logger.log_table(key, ["a", "b"], [[tensor[0], tensor.sum()]])
    elif kind == "text":
        logger.log_text(key, ["a"], data=[[tensor[1]]])
    elif kind == "audio":
        logger.log_audio(key, [tensor / 1000], sample_rate=[8000])
    else:
        logger.log_video(key, [tensor.view(1, 1, 2, 2)])


def anything(ordinal, logger):
    # Encoding a video takes libraries that we do not install. What matters here is who reads the tensor.
    wandb.Video = lambda frames: float(np.asarray(frames).sum())
    pick, expected = random.Random(0), {}
    calls = {"log_metrics": logger.log_metrics, "run.log": logger.experiment.log, "wandb.log": wandb.log}
    for case in range(CASES):
        tensor = xm.all_reduce("sum", (torch.arange(4.0) + case + ordinal).to("xla"))
        values, key = [2.0 * (i + case) + 1 for i in range(4)], f"key{case % 9}"
        if pick.random() < 0.3:
            torch_xla.sync()
        kind = pick.choice([*calls, *calls, "image", "table", "text", "audio", "video"])
        if kind in calls:
            value, expected[case] = nest(pick, tensor, values, pick.randrange(3))
            calls[kind]({"case": case, key: value})
            del value
        else:
            media(logger, kind, f"{kind}{case}", tensor)
        if pick.random() < 0.3:
            tensor.add_(1)
        if pick.random() < 0.6:
            torch_xla.sync()
        note("call", ordinal=ordinal, call=kind, graphs=len(graphs()))
    torch_xla.sync()
    note("anything", ordinal=ordinal, graphs=graphs(), expected=expected)


def behind_a_rank_check(ordinal, logger):
    tensor = torch.ones(2).to("xla")
    torch_xla.sync()
    logger.log_metrics({"everywhere": tensor.sum()})
    if ordinal == 0:
        logger.log_metrics({"computed": tensor, "alone": tensor.mean(), "meta": torch.ones(1, device="meta")})
    torch_xla.sync()


def while_the_job_runs(ordinal, logger):
    """On a TPU the job may hang here, and so never come to its end."""
    timeouts.lone_key = timeouts.tick = 0.1
    if ordinal == 0:
        logger.log_metrics({"alone": torch.ones(2).to("xla").mean()})
        common.wait_until(lambda: "pending keys" in session_of(logger).warnings._said, "no warning came")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with XlaSafeWandbLogger(save_dir=name) as logger:
            torch_xla.launch(globals()[name], (logger,), start_method="fork")
