import inspect
import re

import pytest
from harness import ROOT, Job
from manual_examples import examples

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run

PAGES = [ROOT / "README.rst", ROOT / "CHANGELOG.rst", *sorted((ROOT / "docs").glob("*.rst"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_it_is_valid_and_its_links_lead_somewhere(page):
    examples(page)  # raises on a warning
    for target in re.findall(r"<([\w./-]+)>`_", page.read_text()):
        assert (page.parent / target).exists()
    assert page.name == "README.rst" or f"<{page.relative_to(ROOT)}>" in PAGES[0].read_text()


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page.stem not in ("CHANGELOG", "contributing")) < 9000


def test_the_reference_names_every_new_parameter():
    text = (ROOT / "docs/reference.rst").read_text()
    parameters = inspect.signature(XlaSafeWandbLogger).parameters.values()
    assert [one.name for one in parameters if one.kind is one.KEYWORD_ONLY and f"``{one.name}" not in text] == []


def test_troubleshooting_quotes_our_real_messages():
    source = "".join(file.read_text() for file in (ROOT / "lightning_wandb_xla").rglob("*.py"))
    ours = (ROOT / "docs/troubleshooting.rst").read_text().partition("From this package")[2]
    quotes = re.findall(r'"([^"]+)"', ours)
    assert quotes and [quote for quote in quotes if quote not in source] == []


@pytest.mark.xla
@pytest.mark.slow
def test_the_examples_run(tmp_path):
    job = Job(tmp_path, "manual_examples.py", *PAGES, layout="v3-8").wait()
    assert len(job.notes("example")) == sum(len(examples(page)) for page in PAGES) > 5
    assert [run.exit_code for run in job.runs] == [0] * 8 and job.warnings == []


@pytest.mark.xla
@pytest.mark.slow
def test_the_demo(tmp_path):
    Job(tmp_path, ROOT / "examples/train.py", layout="v3-8", cold=True).wait()
    output = Job(tmp_path, "-m", "lightning_wandb_xla", "show", ".").wait().output
    assert output.count("finished, exit code 0") == 1 and len(read_run(tmp_path).series("train/loss")) == 24
    assert re.findall(r"per_core/train/loss/(\d)", output) == list("01234567")
    Job(tmp_path, ROOT / "examples/plot_run.py", ".", "demo.png").wait()
    assert (tmp_path / "demo.png").stat().st_size > 10_000
