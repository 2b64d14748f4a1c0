"""Measures what other hosts' ranks cost, on a real ``TCPStore`` in a process of its own. Writes ``ranks.jsonl``.

The ranks are simulated: one process holds a connection and a ``StoreMirror`` for each, and they send in turn.
Each has the facts of a healthy job with both options.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from lightning_wandb_xla.health.replicas import WEIGHTS
from lightning_wandb_xla.job import store as job_store
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.stalls.heartbeat import PROGRESS
from lightning_wandb_xla.util.log import process_warnings

SIZES, ROUNDS = (8, 1024), 20
SERVER = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
print(store.port, flush=True)
sys.stdin.read()
"""


def milliseconds(work, *args):
    """Of the calling thread's CPU time, since that is what a training process gives up."""
    start = time.thread_time()
    work(*args)
    return 1e3 * (time.thread_time() - start)


def status_of(rank, ranks, step):
    facts = {WEIGHTS: {"1234567890-0": None}, PROGRESS: (step, 3 * step, round(1 / (rank + step), 5), False)}
    return RankStatus(Rank(rank, ranks, rank % 8, rank // 8, True), 0, True, True, facts=facts)


def measure(store, ranks):
    """It calls what a mirror's thread does, so that the time is this thread's."""
    job_store.default_store = lambda: store
    with tempfile.TemporaryDirectory() as path:
        first, *others = [job_store.StoreMirror(SharedFolder(path), process_warnings) for _ in range(ranks)]
        for mirror in (first, *others):
            mirror.begin_stage(str(ranks))
        sends, collections, readings = [], [], []
        for step in range(ROUNDS):
            statuses = [status_of(rank, ranks, step) for rank in range(1, ranks)]
            for mirror, status in zip(others, statuses, strict=True):
                sends.append(milliseconds(mirror._exchange, status, mirror.stage))
            collections.append(milliseconds(first._exchange, status_of(0, ranks, 1), first.stage))
            readings.append(milliseconds(first.statuses))
        assert len(first.statuses()) == ranks
    times = {"send": sends, "collect": collections, "read": readings}
    size = max(len(json.dumps(status)) for status in statuses)
    return {"ranks": ranks, "bytes": size} | {name: statistics.median(values) for name, values in times.items()}


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        client = dist.TCPStore("127.0.0.1", int(server.stdout.readline()))
        Path("ranks.jsonl").write_text("\n".join(json.dumps(measure(client, ranks)) for ranks in SIZES))
