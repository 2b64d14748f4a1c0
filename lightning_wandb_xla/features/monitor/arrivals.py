"""Counts the ranks that have come to ``init_process_group``, once that is slow. A healthy start never does."""

import os
import socket
import threading

from lightning_wandb_xla import notices
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.upstream import torch

#: The most seconds that a rank waits before it enters itself, and those between two counts.
_PATIENCE, _PERIOD = 10.0, 1.0


def count(folder: SharedFolder, rank: int, world: int, connected: threading.Event, timeout: float) -> None:
    """Keep the count in the folder until ``connected``. The store is the one that the rank itself is connecting to."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if host is None or port is None:
        return
    key = torch.store_key(f"arrived-{torch.restart_count()}")
    store, wait = None, min(timeout / 4, _PATIENCE)
    while not connected.wait(wait):
        arrived, wait = None, _PERIOD
        try:
            if store is None:
                socket.create_connection((host, int(port)), _PERIOD).close()  # torch's client would print its retries
                store = torch.store_at(host, int(port))
                store.add(key, 1)
            arrived = store.add(key, 0)
        except (OSError, RuntimeError):
            notices.log.debug("Could not count the ranks", exc_info=True)
        folder.post(notes.ARRIVALS, describe(rank, arrived, world, f"{host}:{port}"), keep=False)
    folder.remove(notes.ARRIVALS)


def describe(rank: int, arrived: int | None, world: int, address: str) -> str:
    if arrived is None:
        return f"rank {rank} of {world} finds no one at {address}, so rank 0 has not arrived or that address is wrong"
    if arrived >= world:
        return f"all {world} ranks have arrived at {address}, but cannot connect to each other"
    count = f"{arrived} of {world} ranks {'has' if arrived == 1 else 'have'} arrived at {address}"
    return f"{count}; check that the cluster starts as many tasks as devices times num_nodes"
