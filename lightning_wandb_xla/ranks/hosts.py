"""Whether this process can know that it is its job's only launcher, before any strategy exists."""

import functools
import os

from lightning_wandb_xla import deadline
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import xla

DEADLINE = 3.0
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK"),
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK"),
)


def has_nonzero_rank() -> bool:
    return any(os.environ.get(name, "").lstrip("0") for name in _RANK_VARIABLES)


@functools.cache
def may_be_pod() -> bool:
    """True on a TPU host that has peers, or that cannot find out in time. Ordinal 0 may be on any host."""
    if not xla.has_tpu_chips():
        return False
    answer = deadline.start(xla.count_hosts)
    return not deadline.wait(answer, DEADLINE) or answer.exception() is not None or answer.result() != 1


def may_have_peers() -> bool:
    """Whether another launcher may create the run. On a TPU, torchrun's rank 0 need not have ordinal 0."""
    return has_nonzero_rank() or may_be_pod() or (os.environ.get("WORLD_SIZE", "1") != "1" and xla.has_tpu_chips())


def may_span_hosts(core: cores.Core | None) -> bool:
    """Whether the job may have other hosts, as seen by its rank 0."""
    if core is not None and cores.thread_core():
        return core.has_other_hosts
    sizes = ("GROUP_WORLD_SIZE", "SLURM_NNODES")
    return may_be_pod() or "NODE_RANK" in os.environ or any(os.environ.get(name, "1") != "1" for name in sizes)
