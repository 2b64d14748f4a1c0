"""stock|ours|lazy FILE: runs the file with that class as ``Logger``, and notes each top-level expression's value."""

import ast
import copy
import functools
import os
import pickle
import sys
from argparse import Namespace
from pathlib import Path

import common
import numpy as np
import torch
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

ATTRIBUTES = (
    *("name", "version", "save_dir", "log_dir", "root_dir", "add_file_policy", "_wandb_init", "_project", "_name"),
    *("_id", "_save_dir", "_offline", "_log_model", "_prefix", "_checkpoint_name"),
)


def plain(value):
    """Types are kept apart, since JSON would make a list of a tuple."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value), *(["<tuple>"] if isinstance(value, tuple) else [])]
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


def attributes(logger):
    found = {name: getattr(logger, name) for name in ATTRIBUTES}
    return {**found, "_experiment": logger._experiment is not None, "_logged": sorted(logger._logged_model_time)}


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    return None


def fit(logger, model=None, **kwargs):
    trainer = common.trainer(logger, **kwargs)
    trainer.fit(model or common.Regression())
    return trainer


def saving(**kwargs):
    return {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(**kwargs)]}


class Failing(common.Regression):
    def on_train_end(self):
        raise KeyError("boom")  # boom


def logger_class(kind):
    if kind == "stock":
        return WandbLogger
    from lightning_wandb_xla import XlaSafeWandbLogger

    return XlaSafeWandbLogger if kind == "ours" else functools.partial(XlaSafeWandbLogger, eager=False)


if __name__ == "__main__":
    kind, source = sys.argv[1], Path(sys.argv[2]).read_text()
    os.chdir("work")
    libraries = {"copy": copy, "pickle": pickle, "np": np, "torch": torch, "wandb": wandb, "Namespace": Namespace}
    names = {**globals(), **libraries, "Logger": logger_class(kind), "Model": common.Regression}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Expr):
            value = eval(compile(ast.Expression(statement.value), "script", "eval"), names)
            common.note("value", of=ast.get_source_segment(source, statement), value=plain(value))
        else:
            exec(compile(ast.Module([statement], []), "script", "exec"), names)
    if "logger" in names:
        common.note("value", of="logger", value=plain(attributes(names["logger"])))
