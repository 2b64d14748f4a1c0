"""The example notebook, in a real Jupyter kernel."""

import os

import nbformat
import pytest
from harness import ROOT, until
from jupyter_client.manager import start_new_kernel

from lightning_wandb_xla.testing import read_runs

pytestmark = [pytest.mark.xla, pytest.mark.release]
PAUSE = """
import pathlib, threading
def pause(self, batch, index):
    if index == 2:
        pathlib.Path(f"paused-{self.global_rank}").touch()
        threading.Event().wait()
Regression.on_train_batch_start = pause
"""


@pytest.fixture
def kernel(tmp_path):
    with (tmp_path / "kernel.log").open("w") as log:
        env = {**os.environ, "IPYTHONDIR": str(tmp_path / "ipython"), "TPU_PROCESS_ADDRESSES": "local"}
        manager, client = start_new_kernel(cwd=tmp_path, env=env, stdout=log, stderr=log)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_the_training_cell_runs_twice_and_again_after_an_interrupt(tmp_path, kernel):
    manager, client = kernel
    cells = [cell for cell in nbformat.read(ROOT / "examples/kaggle_colab.ipynb", 4).cells if cell.cell_type == "code"]
    _install, setup, train, show = (cell.source for cell in cells)

    def run(*sources):
        for source in sources:
            reply = client.execute(source, reply=True, timeout=120)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])

    run(setup, "assert 'TPU_PROCESS_ADDRESSES' not in os.environ", train, train, PAUSE)
    client.execute(train, stop_on_error=False)
    until(lambda: len(list(tmp_path.glob("paused-*"))) == 8)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=30)["content"]["status"] == "error"
    run("del Regression.on_train_batch_start", train, show)
    found = [(run.exit_code, [step for step, _ in run.series("train/loss")]) for run in read_runs(tmp_path)]
    whole = (0, list(range(8)))
    assert found == [whole, whole, (1, [0, 1]), whole]
