"""What one rank tells the job's other processes of itself."""

from typing import Any, NamedTuple

from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.rank import Rank


class RankStatus(NamedTuple):
    """One process writes it, and replaces it whole."""

    #: None for what concerns a process as a whole, such as the main process's error.
    rank: Rank | None
    #: It is 0 in the status of a rank on another host.
    pid: int
    #: Whether the rank is at work. If its process is gone meanwhile, it has died.
    running: bool = False
    #: Whether rank 0 gets this status through the process group's store.
    is_mirrored: bool = False
    #: The errors and signals that have ended it.
    causes: tuple[Cause, ...] = ()
    lost_rows: int = 0
    #: What plugins have found out, each under a name of its own.
    facts: dict[str, Any] = {}

    @classmethod
    def from_json(cls, fields: list[Any]) -> "RankStatus":
        rank, pid, running, is_mirrored, causes, *rest = fields
        return cls(rank and Rank(*rank), pid, running, is_mirrored, tuple(Cause(*cause) for cause in causes), *rest)
