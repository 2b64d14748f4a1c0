"""SEEDS: trains seeded random loops twice, with a logger that reads each value at once and with ours.

On one device that is the stock logger. On several cores, where that fails, it is ours with ``defer_metrics=False``.
"""

import functools
import random
import sys

import common
import lightning as L
import torch
import torch_xla
import torch_xla.runtime as xr
import wandb
from common import note
from internals import session_of
from lightning.pytorch.loggers import Logger, WandbLogger

from lightning_wandb_xla import XlaSafeWandbLogger

STEPS = 6
PLACES = ("before forward", "after forward", "after backward", "after update")
VALUES = {
    "loss": lambda model: model.loss,  # pending or computed, by its place
    "detached": lambda model: model.loss.detach(),
    "temporary": lambda model: model.average * 3,
    "parameter": lambda model: model.scale,
    "view": lambda model: model.counts[1],
    "view of a parameter": lambda model: model.layers[0].bias[2],
    "buffer": lambda model: model.average,
    "baseline": lambda model: model.baseline,
}
compiled_add = torch.compile(lambda tensor: tensor.add_(3), backend="openxla")


def reduce_in_place(tensor):
    """The function in ``xla_model`` skips this on one device."""
    torch_xla._XLAC._xla_all_reduce_inplace("sum", [tensor], 0.75, [], True)


def load_state(model):
    model.load_state_dict({name: value * 0.875 + 0.125 for name, value in model.state_dict().items()})


def compiled_update(model):
    torch_xla.sync()  # or it would reuse a buffer that the script's own pending loss needs
    compiled_add(model.scale.detach())


CHANGES = {
    "in place": lambda model: (model.average.mul_(0.5).add_(2), model.counts.add_(2)),
    "moving average": lambda model: model.baseline.mul_(0.75).add_(0.25 * model.loss.detach()),
    "data": lambda model: (model.scale.data.mul_(0.75), model.average.data.add_(2)),
    "foreach": lambda model: torch._foreach_add_([model.average, model.counts], 2),
    "copy": lambda model: model.average.copy_(model.counts.sum() * random.uniform(2, 3)),
    "compiled": lambda model: compiled_add(model.average),
    "compiled update": compiled_update,
    "all-reduce": lambda model: reduce_in_place(model.average),
    "load_state_dict": load_state,
    "sync": lambda model: torch_xla.sync(),
}
#: Autograd refuses these between the forward and the backward pass.
NEED_NO_GRAPH = ("load_state_dict", "compiled update")


class Plan:
    def __init__(self, seed, may_use_trainer):
        pick = random.Random(seed)
        self.seed, self.uses_trainer = seed, may_use_trainer and seed % 4 == 3
        self.dropout, self.accumulation = pick.choice([0, 0.5]), pick.choice([1, 1, 2])
        self.foreach, self.has_other_logger, self.watches = (pick.random() < 0.4 for _ in range(3))
        self.actions = {place: [] for place in PLACES}
        for number in range(pick.randint(5, 9)):
            place, period = pick.choice(PLACES), pick.choice([1, 1, 1, 2])
            if number < 2 or pick.random() < 0.4:
                how = pick.choice(["framework", "framework", "nested", "bar"])
                self.actions[place].append((period, how, pick.choice(list(VALUES)), f"{seed}/{number}"))
            else:
                allowed = [name for name in CHANGES if place != "after forward" or name not in NEED_NO_GRAPH]
                self.actions[place].append((period, "change", pick.choice(allowed), None))
        self.actions["after update"].append((1, "change", "sync", None))
        pick.shuffle(self.actions["after update"])


class Spy(Logger):
    name, version = "spy", 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.calls.append({**metrics, "step": step})


class Model(L.LightningModule):
    def __init__(self, plan, logger):
        super().__init__()
        self.plan, self.own_logger, self.step, self.norms = plan, [logger], 0, []
        linear = functools.partial(torch.nn.Linear, 4)
        self.layers = torch.nn.Sequential(linear(4), torch.nn.Dropout(plan.dropout), linear(1))
        self.scale = torch.nn.Parameter(torch.tensor(2.5))
        for name, value in {"average": 4.0, "baseline": 0.5, "counts": [2.0, 3.0], "loss": 7.0}.items():
            self.register_buffer(name, torch.tensor(value), persistent=name != "loss")

    def act(self, place, log):
        for period, how, what, key in self.plan.actions[place]:
            if self.step % period:
                continue
            if how == "change":
                with torch.no_grad():
                    CHANGES[what](self)
            elif how == "nested":
                self.own_logger[0].log_metrics({key: {"inside": VALUES[what](self).detach()}}, self.step)
            else:
                log(key, VALUES[what](self), how == "bar")

    def forward(self, log):
        self.act("before forward", log)
        output = self.layers(common.X[: 4 + xr.global_ordinal()][-4:].to(self.scale.device))
        self.loss = (output * (self.scale / 20 + 1) - self.baseline).square().mean()
        self.act("after forward", log)
        return self.loss

    def note_gradient(self):
        if self.plan.watches and not getattr(self.own_logger[0], "is_tested", False):
            self.norms.append(self.layers[0].weight.grad.norm().item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, foreach=self.plan.foreach)

    def log_in_trainer(self, key, value, is_shown):
        self.log(key, value, prog_bar=is_shown)

    def training_step(self, batch):
        return self(self.log_in_trainer)

    def on_after_backward(self):
        self.act("after backward", self.log_in_trainer)

    def on_before_optimizer_step(self, optimizer):
        self.note_gradient()

    def on_train_batch_end(self, *args):
        self.act("after update", self.log_in_trainer)
        self.step += 1


def with_fabric(fabric, model):
    def log(key, value, is_shown):
        fabric.log(key, value, model.step)

    optimizer = model.to(fabric.device).configure_optimizers()
    for model.step in range(STEPS):
        model(log).backward()
        model.act("after backward", log)
        if (model.step + 1) % model.plan.accumulation == 0:
            if fabric.world_size > 1:
                torch_xla.core.xla_model.reduce_gradients(optimizer)
            model.note_gradient()
            optimizer.step()
            optimizer.zero_grad()
        model.act("after update", log)


def train(fabric, plan, logger, kind):
    torch_xla.sync()
    torch_xla.manual_seed(plan.seed)
    random.seed(plan.seed)
    torch.manual_seed(plan.seed)
    model, spy = Model(plan, logger), Spy()
    loggers = fabric._loggers = [logger, *[spy] * plan.has_other_logger]
    if plan.watches and kind == "ours":
        watched = torch.nn.ModuleDict({str(plan.seed): model.layers})
        # As for watch_model. In a worker, watch() learns only after the first step that every core has called it.
        session_of(logger).watches().add(watched, "all", 1, log_graph=False, everywhere=True)
    if plan.uses_trainer:
        trainer = common.trainer(loggers, "tpu1", accumulate_grad_batches=plan.accumulation, limit_val_batches=0)
        trainer.fit(model, torch.utils.data.DataLoader(range(STEPS)))
    else:
        with_fabric(fabric, model)
    spy.save()
    weights = [value.cpu().flatten().tolist() for value in model.state_dict().values()]
    drawn = [torch.rand(1, device=fabric.device).item(), torch.rand(1).item(), random.random()]
    facts = {"weights": sum(weights, []), "drawn": drawn, "spy": spy.calls, "norms": model.norms}
    note(f"{kind} {plan.seed}", ordinal=fabric.global_rank, plan=vars(plan), **facts)


def train_all(fabric, logger, kind):
    with torch.no_grad():  # to compile it syncs, and so moves the seed on
        compiled_add(torch.tensor(2.0).to(fabric.device))
    for seed in range(*map(int, sys.argv[1:])):
        train(fabric, Plan(seed, may_use_trainer=fabric.world_size == 1), logger, kind)


if __name__ == "__main__":
    for kind in ("reference", "ours"):
        fabric = L.Fabric(accelerator="tpu")
        if kind == "reference" and fabric.strategy.launcher is None:
            logger = WandbLogger(save_dir=kind)
        else:
            logger = XlaSafeWandbLogger(save_dir=kind, defer_metrics=kind == "ours")
        logger.is_tested = kind == "ours"
        fabric.launch(train_all, logger, kind)
        wandb.finish()
