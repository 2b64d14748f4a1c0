"""Reads what a job has reported, in its output and in its run."""

import re

from harness import script_named

from lightning_wandb_xla.testing import reader


def line_of(script, mark):
    """The line that ends with the comment ``mark``."""
    lines = script_named(script).read_text().splitlines()
    return next((f"{script}:{i}" for i, text in enumerate(lines, 1) if text.endswith(f"# {mark}")), None)


def said(job, part):
    """Our messages in the part of the output that begins with ``== part``."""
    return re.findall(r"lightning_wandb_xla: (.*)", job.output.partition(f"== {part}\n")[2].partition("== ")[0])


def findings(run):
    if "health.txt" not in run.files:
        return []
    return (run.path / "files/health.txt").read_text().strip().split("\n\n")


def alerts(run):
    return [one.alert.text for one in reader._records(next(run.path.glob("*.wandb"))) if one.HasField("alert")]
