"""Notes which attributes of other libraries differ from what they were before any logger."""

import builtins
import gc
import importlib.util
import os
import signal
import sys
import threading

import common
import torch
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger, self_log
from lightning_wandb_xla.adapter import trainer

optimizers = importlib.import_module("torch.optim.optimizer")


def attributes(*owners):
    found = {f"{owner.__name__}.{name}": value for owner in owners for name, value in vars(owner).items()}
    return {name: value for name, value in found.items() if callable(value) or name == "wandb.run"}


def others():
    modules = [wandb, wandb.sdk.lib.module, wandb.Run, optimizers, torch.optim.SGD, os, threading, threading.Thread]
    hooks = [*optimizers._global_optimizer_pre_hooks, *optimizers._global_optimizer_post_hooks]
    streams = {"stdout": sys.stdout.write, "stderr": sys.stderr.write, "variables": dict(os.environ)}
    rest = {"hooks": hooks, "SIGTERM": signal.getsignal(15), "SIGINT": signal.getsignal(2), "class": type(wandb)}
    return {**attributes(*modules, sys, builtins), **rest, **streams}


def lightning():
    patches = [patch for feature in (trainer, self_log) for patch in feature.patches.declared]
    modules = [module for patch in patches for module in patch.modules if module.startswith("lightning.")]
    owners = [importlib.import_module(module) for module in modules if importlib.util.find_spec(module)]
    return attributes(*owners, *(value for owner in owners for value in vars(owner).values() if type(value) is type))


def compare(kind, before, now):
    common.note(kind, changed=[name for name in {*before, *now} if before.get(name, 0) != now.get(name, 0)])


def train(logger):
    common.trainer(logger).fit(common.Regression())


# What wandb, torch and Lightning change by themselves is no doing of ours.
wandb.init().finish()
train(False)
before, lightning_before = others(), lightning()

first = XlaSafeWandbLogger(per_core=True, watch_model="all", settings={"api_key": "1" * 40})
train(first)
compare("open", before, others())
train(second := XlaSafeWandbLogger())
first.finish()
compare("one left", before, others())
wandb.finish()
compare("finished", before, others())
compare("lightning open", lightning_before, lightning())
del first, second
gc.collect()
compare("lightning gone", lightning_before, lightning())
