"""``python -m lightning_wandb_xla check``: trains briefly on every rank, reads the run back and judges it."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.testing.reader import Run, read_runs
from lightning_wandb_xla.util import xla
from lightning_wandb_xla.util.redact import HIDDEN, hide

STEPS = 8
WATCH_FREQ = 4
DEADLINE = 600.0
_PACKAGES = ("lightning_wandb_xla", "lightning", "torch", "torch-xla", "libtpu", "wandb")
_HARDWARE = {"tpu": "TPU", "emulator": "emulated TPU, since there is no real one", "cpu": "CPU processes"}
_COLUMNS = ("ordinal", "pid", "device", "rank", "run", "writes")
#: What a process has seen, or the whole report, as JSON.
Facts = dict[str, Any]


def tag(step: int, rank: int) -> float:
    """Return what a rank logs, so that a row shows who wrote it."""
    return 10_000.0 * step + rank


def main(as_json: bool, online: bool) -> int:
    hardware = "cpu"
    if xla.has_tpu_chips():
        hardware = "tpu"
    elif importlib.util.find_spec("torch_xla"):
        hardware = "emulator"
    folder = SharedFolder(tempfile.mkdtemp(prefix="lightning-wandb-xla-check-"))
    mode = "online" if online else "offline"
    exit_code = _run("train", folder.path, hardware, mode)
    ranks = list(folder.read_all("core-").values())
    guarantees = judge(exit_code, read_runs(folder.path), ranks, folder.read("main") or {})
    if exit_code == 0:
        _run("time_steps", folder.path, hardware, "offline", "--layout=1x1", "--device-time=0.03")
    processes, has_passed = len({rank["pid"] for rank in ranks}), all(guarantees.values())
    report = {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "hardware": hardware,
        "layout": f"{processes}x{len(ranks) // max(processes, 1)}",
        "mode": mode,
        "cores": [{key: rank[key] for key in _COLUMNS} for rank in ranks],
        "step_time_ratio": folder.read("timing"),
        "guarantees": guarantees,
        "passed": has_passed,
    }
    if not has_passed:
        report["output"] = redact((folder.path / "output").read_text(errors="replace"))[-4000:]
    shutil.rmtree(folder.path, ignore_errors=True)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return int(not has_passed)


def _run(function: str, folder: Path, hardware: str, mode: str, *emulator_options: str) -> int | None:
    """Run a function of ``check_job``, and return its exit code, or None if it hung."""
    emulate = ["-m", "lightning_wandb_xla", "emulate", *emulator_options] if hardware == "emulator" else []
    command = [sys.executable, *emulate, "-m", "lightning_wandb_xla.testing.check_job", function, hardware, str(folder)]
    env = {
        name: value for name, value in os.environ.items() if not re.match("WANDB_(RUN_|SWEEP_|RESUME|SERVICE)", name)
    }
    env["WANDB_MODE"] = mode
    if mode == "offline":
        env["WANDB_ERROR_REPORTING"] = "false"
    with (folder / "output").open("a") as output:
        job = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return job.wait(DEADLINE)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def judge(exit_code: int | None, runs: list[Run], ranks: list[Facts], main_process: Facts) -> dict[str, bool]:
    """Return whether each guarantee held. On a pod, each host judges its own ranks and its own run."""
    run = runs[0] if runs else Run()
    is_writer_here = not ranks or ranks[0]["ordinal"] == 0
    main_id = run.id if is_writer_here else run.group

    def every(test: Callable[[Facts], bool]) -> bool:
        return bool(ranks) and all(map(test, ranks))

    def is_exact(key: str, rank: int) -> bool:
        return run.series(key) == [(step, tag(step, rank)) for step in range(STEPS)]

    found = {
        "the job ends, with exit code 0": exit_code == 0,
        "one run, finished, with no row lost": len(runs) == 1 and run.exit_code == 0 and "lost_rows" not in run.summary,
        "every core and the launcher know the run": every(lambda one: one["run"] == main_process.get("run") == main_id),
        "each core's rank is its ordinal": every(lambda one: one["rank"] == one["ordinal"]),
        "only ordinal 0 writes": every(lambda one: one["writes"] == (one["ordinal"] == 0)),
        "per_core has each core's own values": every(
            lambda one: is_exact(f"per_core/tag/{one['ordinal']}", one["ordinal"])
        ),
        "the launcher gets the trained weights": every(lambda one: one["bias"] == main_process.get("bias") != 0),
    }
    if any("graphs" in one for one in ranks):
        found["all cores run the same graphs in the training loop"] = every(
            lambda one: len(one["graphs"]) >= STEPS and one["graphs"] == ranks[0]["graphs"]
        )
    if is_writer_here:
        watched = [step for step, _ in run.series("gradients/linear.weight")]
        counts = [(step, 2 * step + 2) for step in range(STEPS)]
        found |= {
            "each step is logged once, with ordinal 0's value": is_exact("tag", 0),
            "a value that changes afterwards is logged as it was": run.series("count") == counts,
            "watch logs each watched step once": watched == list(range(WATCH_FREQ - 1, STEPS, WATCH_FREQ)),
            "test() stays in the same run": len(run.series("test")) == 1,
        }
    return found


def redact(text: str) -> str:
    """Return the text without any key that we know, or anything that looks like one."""
    text = hide(text).replace(os.getenv("WANDB_API_KEY") or HIDDEN, HIDDEN)  # this one may be too short for hide()
    return re.sub(HIDDEN + r"|wandb_v\d+_\w+|\b[0-9a-fA-F]{40}\b", "<key>", text)


def _version(name: str) -> str | None:
    return next((installed.version for installed in importlib.metadata.distributions(name=name)), None)


def _print(report: Facts) -> None:
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
    print("Hardware:", _HARDWARE[report["hardware"]])
    print("Layout: {layout} (processes x threads)\nW&B mode: {mode}\n".format_map(report))
    for row in (*report["cores"][:1], *map(dict.values, report["cores"])):  # the first one's keys are the heading
        print("".join(f"{cell!s:<10}" for cell in row).rstrip())
    print()
    for name, has_held in report["guarantees"].items():
        word = "pass " if has_held else "FAIL "
        print(word, name)
    ratio = report["step_time_ratio"]
    if ratio:
        print(f"\nA step that logs five metrics takes {ratio:.2f} of the time of one that logs nothing.")
    if "output" in report:
        print("\nThe end of the job's output:\n" + report["output"])
