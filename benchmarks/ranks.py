"""Measures what other hosts' ranks cost, on a real ``TCPStore`` in a process of its own. Writes ``ranks.jsonl``.

The ranks are simulated: one process holds a connection and an ``Outbox`` for each, and they send in turn.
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

from lightning_wandb_xla.features.monitor.remote import Bulletin, Inbox, Outbox
from lightning_wandb_xla.job.folder import SharedFolder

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


def measure(store, ranks):
    with tempfile.TemporaryDirectory() as path:
        inbox = Inbox(store, str(ranks), SharedFolder(path))
        outboxes = {rank: Outbox(store.clone(), str(ranks)) for rank in range(1, ranks)}
        sends, collections = [], []
        for step in range(ROUNDS):
            bulletins = {rank: Bulletin(rank, step, 3 * step, 1 / (rank + step)) for rank in outboxes}
            sends += [milliseconds(outbox.send, bulletins[rank]) for rank, outbox in outboxes.items()]
            collections.append(milliseconds(inbox.collect))
    size = max(len(json.dumps(bulletin)) for bulletin in bulletins.values())
    return {"ranks": ranks, "bytes": size, "send": statistics.median(sends), "collect": statistics.median(collections)}


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        client = dist.TCPStore("127.0.0.1", int(server.stdout.readline()))
        Path("ranks.jsonl").write_text("\n".join(json.dumps(measure(client, ranks)) for ranks in SIZES))
