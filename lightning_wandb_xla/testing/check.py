"""``python -m lightning_wandb_xla check``: trains briefly on every core, reads the run back and judges it."""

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
from pathlib import Path
from typing import Any

from lightning_wandb_xla.testing.reader import Run, read_runs
from lightning_wandb_xla.util import xla
from lightning_wandb_xla.util.redact import HIDDEN, hide

STEPS = 8
WATCH_FREQ = 4
DEADLINE = 600.0
_PACKAGES = ("lightning_wandb_xla", "lightning", "torch", "torch-xla", "libtpu", "wandb")


def tag(step: int, ordinal: int) -> float:
    """What each core logs, so that a row shows who wrote it."""
    return 10_000.0 * step + ordinal


def main(as_json: bool, online: bool) -> int:
    hardware = "tpu" if xla.has_tpu_chips() else "emulator" if importlib.util.find_spec("torch_xla") else "cpu"
    folder = Path(tempfile.mkdtemp(prefix="lightning-wandb-xla-check-"))
    exit_code = _run("check_job", folder, hardware, online)
    if exit_code == 0:
        _run("check_timing", folder, hardware, online=False)
    cores = sorted((json.loads(file.read_text()) for file in folder.glob("core-*")), key=lambda core: core["ordinal"])
    launcher = json.loads(file.read_text()) if (file := folder / "launcher").exists() else {}
    guarantees = judge(exit_code, read_runs(folder), cores, launcher)
    processes = len({core["pid"] for core in cores})
    report = {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "hardware": hardware,
        "layout": f"{processes}x{len(cores) // max(processes, 1)}",
        "mode": "online" if online else "offline",
        "cores": [{key: core[key] for key in ("ordinal", "pid", "device", "rank", "run", "writes")} for core in cores],
        "step_time_ratio": json.loads(file.read_text()) if (file := folder / "timing").exists() else None,
        "guarantees": guarantees,
        "passed": all(guarantees.values()),
    }
    if not report["passed"]:
        report["output"] = redact((folder / "output").read_text(errors="replace"))[-4000:]
    shutil.rmtree(folder, ignore_errors=True)
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    return int(not report["passed"])


def _run(module: str, folder: Path, hardware: str, online: bool) -> int | None:
    """Run one of our jobs, and return its exit code, or None if it hung."""
    layout = ["--layout", "1x1", "--device-time", "0.03"] if module == "check_timing" else []
    emulate = ["-m", "lightning_wandb_xla", "emulate", *layout] if hardware == "emulator" else []
    command = [sys.executable, *emulate, "-m", f"{__package__}.{module}", hardware, str(folder)]
    env = {
        name: value for name, value in os.environ.items() if not re.match("WANDB_(RUN_|SWEEP_|RESUME|SERVICE)", name)
    }
    env["WANDB_MODE"] = "online" if online else "offline"
    if not online:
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


def judge(exit_code: int | None, runs: list[Run], cores: list[Any], launcher: dict[str, Any]) -> dict[str, bool]:
    """Return whether each guarantee held. On a pod, each host judges its own cores and its own run."""
    run = runs[0] if runs else Run()
    writer_here = not cores or cores[0]["ordinal"] == 0

    def every(test: Any) -> bool:
        return bool(cores) and all(map(test, cores))

    def exact(key: str, ordinal: int) -> bool:
        return run.series(key) == [(step, tag(step, ordinal)) for step in range(STEPS)]

    main_id = run.id if writer_here else run.group
    found = {
        "the job ends, with exit code 0": exit_code == 0,
        "one run, finished, with no row lost": len(runs) == 1 and run.exit_code == 0 and "lost_rows" not in run.summary,
        "every core and the launcher know the run": every(lambda core: core["run"] == launcher.get("run") == main_id),
        "each core's rank is its ordinal": every(lambda core: core["rank"] == core["ordinal"]),
        "only ordinal 0 writes": every(lambda core: core["writes"] == (core["ordinal"] == 0)),
        "per_core has each core's own values": every(lambda c: exact(f"per_core/tag/{c['ordinal']}", c["ordinal"])),
        "the launcher gets the trained weights": every(lambda core: core["bias"] == launcher.get("bias") != 0),
    }
    if any("graphs" in core for core in cores):
        same = every(lambda core: len(core["graphs"]) >= STEPS and core["graphs"] == cores[0]["graphs"])
        found["all cores run the same graphs in the training loop"] = same
    if writer_here:
        watched = [step for step, _ in run.series("gradients/linear.weight")]
        found["each step is logged once, with ordinal 0's value"] = exact("tag", 0)
        counts = [(step, 2.0 * step + 2) for step in range(STEPS)]
        found["a value that changes afterwards is logged as it was"] = run.series("count") == counts
        found["watch logs each watched step once"] = watched == list(range(WATCH_FREQ - 1, STEPS, WATCH_FREQ))
        found["test() stays in the same run"] = len(run.series("test")) == 1
    return found


def redact(text: str) -> str:
    """Return the text without any key that we know, or anything that looks like one."""
    text = hide(text).replace(HIDDEN, "<key>")
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "<key>")
    return re.sub(r"wandb_v\d+_\w+|\b[0-9a-fA-F]{40}\b", "<key>", text)


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _as_text(report: dict[str, Any]) -> str:
    hardware = {"tpu": "TPU", "emulator": "emulated TPU, since there is no real one", "cpu": "CPU processes"}
    lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)]
    lines += [f"Hardware: {hardware[report['hardware']]}", f"Layout: {report['layout']} (processes x threads)"]
    lines += [f"W&B mode: {report['mode']}", ""]
    table = [core.keys() for core in report["cores"][:1]] + [core.values() for core in report["cores"]]
    lines += ["".join(f"{cell!s:<10}" for cell in row).rstrip() for row in table]
    lines += ["", *(f"{'pass' if held else 'FAIL'}  {name}" for name, held in report["guarantees"].items())]
    if (ratio := report["step_time_ratio"]) is not None:
        lines += ["", f"A step that logs five metrics takes {ratio:.2f} of the time of one that logs nothing."]
    if "output" in report:
        lines += ["", "The end of the job's output:", report["output"]]
    return "\n".join(lines)
