"""The findings of a host. Each is entered once, by whichever process comes to it first."""

import time
import zlib

from lightning_wandb_xla.diagnosis import evidence, nonfinite, replicas
from lightning_wandb_xla.job import credentials, notes
from lightning_wandb_xla.job.folder import SharedFolder

#: What the causes of the findings of ``nonfinite`` begin with.
NONFINITE = "nonfinite "


def enter(folder: SharedFolder, cause: str, text: str) -> bool:
    """Return whether the cause is new to the host."""
    name = zlib.crc32(ascii(cause).encode())
    if is_new := not folder.has(notes.FINDING.of(name)) and folder.claim(notes.WARNED.of(name)):
        folder.post(notes.FINDING.of(name), [time.monotonic(), credentials.hide(text)])
    return is_new


def entered(folder: SharedFolder) -> list[str]:
    return [text for _, text in sorted(folder.read_all(notes.FINDING.each).values())]


def from_evidence(folder: SharedFolder, is_whole_job: bool = True) -> dict[str, str]:
    """Return the text for each cause that the cores' evidence shows."""
    by_core = evidence.of_all_cores(folder)

    def of_kind(kind: str) -> dict[int, dict[str, object]]:
        return {ordinal: one.get(kind, {}) for ordinal, one in by_core.items()}

    found = {cause: str(text) for own in reversed(of_kind("findings").values()) for cause, text in own.items()}
    if text := replicas.finding(of_kind("weights")):
        found["replicas"] = text
    for kind, text in nonfinite.findings(of_kind("nonfinite"), is_whole_job).items():
        found[NONFINITE + kind] = text
    return found
