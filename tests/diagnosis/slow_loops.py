"""LOOP...: runs each on one XLA device with ``health=True``, in a folder of its name. A comment marks each fault."""

import sys
import warnings

import common
import lightning as L
import torch
import torch_xla
from common import note
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.health.trace import Trace

STEPS = 16
common.count_calls(Trace, "stop")


def train(logger, forward, sync=torch_xla.sync, model=None):
    """Return the weights, and the compiles and the graphs that it took."""
    torch_xla.sync()
    torch_xla.manual_seed(0), torch.manual_seed(0)
    model, before = model or torch.nn.Linear(4, 4), counts()
    fabric = L.Fabric(accelerator="tpu", devices=1, loggers=logger)
    fabric.setup(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        forward(model, common.X[:20].to("xla"), step).backward()
        optimizer.step()  # no_sync
        sync()
    return model.weight.cpu().tolist(), [new - old for new, old in zip(counts(), before, strict=True)]


def counts():
    return [torch_xla._XLAC._xla_counter_value(name) or 0 for name in ("UncachedCompile", "CachedCompile")]


def shape(logger):
    def forward(model, x, step):
        x = torch.ones(1 + step, 4).to("xla")  # shape
        return model(x).sum() * step

    train(logger, forward)


def buckets(logger):
    train(logger, lambda model, x, step: model(torch.ones(70 + step % 12, 4).to("xla")).sum())


LIBRARY = """
def training_step(self, batch):
    loss = self.loss(batch)
    loss.item()
    batch[0].cpu(), batch[1].cpu()
    return loss
"""


def installed(logger):
    methods = {}
    exec(compile(LIBRARY, "/env/site-packages/forecaster.py", "exec"), methods)
    common.trainer(logger, "tpu1", max_epochs=4, limit_val_batches=0).fit(type("Net", (common.Regression,), methods)())


ignored = installed


def index(logger):
    train(logger, lambda model, x, step: model(x)[step].sum())  # index


def argument(logger):
    train(logger, lambda model, x, step: model(x).roll(step + 1, 0)[0].sum())  # argument


def depth(logger):
    def forward(model, x, step):
        for _ in range(step):
            x = x.tanh()  # depth
        return model(x).sum()

    train(logger, forward)


def no_sync(logger):
    def forward(model, x, step):
        (loss := model(x).sum()).item()
        return loss

    train(logger, forward, sync=lambda: None)


def copy(logger):
    def forward(model, x, step):
        with torch.device("cpu"):  # a mode of the script's own, which torch needs outermost
            y = torch.nn.functional.dropout(model(x))
        y.detach().cpu()  # copy
        return y.sum()

    torch.set_default_device("cpu")
    results = [train(each, forward) for each in ([], [], logger)]
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context  # torch 2.9's get_default_device fails on the None
    note("untouched", untraced=results[1], traced=results[2], modes=torch._C._len_torch_function_stack())


def mask(logger):
    train(logger, lambda model, x, step: model(x).sum() + x[x > 0].sum())  # mask


def inference(logger):
    L.Fabric(accelerator="tpu", devices=1, loggers=logger).setup(model := torch.nn.Linear(4, 1))
    for step in range(STEPS):
        y = model(torch.ones(30 + step, 4).to("xla"))  # inference
        torch_xla.sync()
        del y


class Ragged(common.Regression):
    def test_step(self, batch):
        self.linear(batch).sum().item()  # test

    def predict_step(self, batch):
        return self.linear(batch)  # predict


def test(logger):
    common.trainer(logger, "tpu1").test(Ragged(), iter([torch.ones(2, 4)] * STEPS), verbose=False)


def predict(logger):
    batches = torch.utils.data.DataLoader([torch.ones(50 + size, 4) for size in range(STEPS)], batch_size=None)
    common.trainer(logger, "tpu1").predict(Ragged(), batches)


def compiled(logger):
    frames = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, inputs: frames.append(graph) or graph)

    def forward(model, x, step):
        (loss := double(model(x)).sum()).item()
        return loss

    train(logger, forward)
    note("compiled", frames=len(frames))


class Ordinary(common.Regression):
    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), prog_bar=True, on_epoch=True)
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(common.X, common.Y), batch_size=3)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 40), "interval": "step"}]


def healthy(logger, setup="tpu1"):
    """It has accumulation, a smaller last batch, a scheduler, clipping, validation, checkpoints and ``watch``."""
    callbacks = [ModelCheckpoint(monitor="val", save_last=True), LearningRateMonitor()]
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 1, "num_sanity_val_steps": 2, "max_epochs": 5}
    logger.watch(model := Ordinary(), "all", 7)
    common.trainer(logger, setup, callbacks=callbacks, enable_checkpointing=True, **settings).fit(model)


def healthy_on_every_core(logger):
    healthy(logger, "tpu")


if __name__ == "__main__":
    warnings.simplefilter("always")
    for name in sys.argv[1:]:
        note("loop", name=name)
        with XlaSafeWandbLogger(save_dir=name, health=name != "ignored" or ["forecaster.py:5"]) as logger:
            globals()[name](logger)
