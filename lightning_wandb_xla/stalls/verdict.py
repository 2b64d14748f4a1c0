"""Says which core holds the job up, from each core's step and stack."""

import collections
import re
from typing import NamedTuple

from lightning_wandb_xla.upstream import places
from lightning_wandb_xla.upstream.places import Stack

MOST_FRAMES, MOST_NAMES = 40, 16
_COMPILING = re.compile(r"/torch/_inductor/|/torch/_dynamo/(convert_frame|output_graph)|/triton/")
_LOADING = re.compile(r"/torch/utils/data/|/parallel_loader\.py:next_item$")
#: On XLA the host waits for its device in a sync or a read, and the device waits in the collective.
_WAITING = re.compile(
    r"/torch/distributed/|/torch_xla/(torch_xla|core/xla_model)\.py|/upstream/xla\w*\.py|/diagnosis/loop\.py:_sync$"
    r"|:_engine_run_backward$"
)
#: These have no frame of their own.
_READING = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")

COMPILE, DATA, WAIT, OTHER = "compile", "data", "wait", "other"


class Sighting(NamedTuple):
    ordinal: int
    step: int
    #: Which of two cores is ahead, also within a step.
    position: int
    #: Empty if the core's process did not answer.
    stack: Stack
    #: XLA is compiling a graph in the core's process.
    is_compiling: bool = False
    #: The id of its process, if native code holds the GIL there. Each of its threads has then stopped just anywhere.
    frozen_in: int | None = None

    @property
    def place(self) -> str:
        return places.place(self.stack)

    @property
    def doing(self) -> str:
        inner = [frame for frame in self.stack if not frame.is_ours]
        names = [f"{frame.file}:{frame.name}" for frame in self.stack]
        outside_ours = [f"{frame.file}:{frame.name}" for frame in inner[:1]]
        is_waiting = any(map(_WAITING.search, names[:1] + outside_ours)) or any(
            _READING.search(frame.source) for frame in inner[:1]
        )
        if (self.is_compiling and is_waiting) or any(map(_COMPILING.search, names)):
            return COMPILE
        if any(map(_LOADING.search, names)):
            return DATA
        return WAIT if is_waiting else OTHER


def compiling(cores: list[Sighting]) -> str | None:
    """Return a sentence on the cores that compile, if any do."""
    found = [core for core in cores if core.doing == COMPILE]
    return f"{_names(found)} {_verb(found)} compiling, {_where(found)}; a long compile is no hang" if found else None


def verdict(cores: list[Sighting], world: int) -> str:
    """Return one sentence on which core holds the job up. ``world`` counts the cores of all hosts."""
    charged, charge = blame(cores, world)
    ordinals = {core.ordinal for core in charged}
    others = [core for core in cores if core.ordinal not in ordinals]
    if not others:
        elsewhere = len(cores) < world and cores[0].doing == WAIT
        hint = "; the core that holds it up is on another host, or has left" if elsewhere else ""
        return f"{_names(cores)} {_state(cores, world)}{hint}"
    pronoun = "it" if len(charged) == 1 else "they"
    rest = f"the other {len(others)}" if len(others) > 1 else _names(others)
    return f"{_names(charged)} {charge}: {pronoun} {_state(charged, world)}; {rest} {_state(others, world)}"


def blame(cores: list[Sighting], world: int) -> tuple[list[Sighting], str]:
    """Return the cores at fault, and what they have done.

    If some cores wait in a collective that the others have passed, the smaller side is taken to be the wrong one.
    """
    busy = [core for core in cores if core.doing != WAIT]
    groups = _waiting_groups([core for core in cores if core.doing == WAIT], is_whole_job=len(cores) == world)
    if busy and (not groups or not all(_has_passed(core, groups[0][0]) for core in busy)):
        first = min(core.position for core in busy)
        frozen = {core.frozen_in for core in busy if core.position == first} - {None}
        behind = [core for core in busy if core.position == first or core.frozen_in in frozen]
        return behind, f"{_verb(behind)} behind"
    ahead = sorted([*busy, *(core for group in groups[1:] for core in group)])
    if not ahead:
        return cores, ""
    if len(groups[0]) < len(ahead):
        return groups[0], "may have called an extra collective"
    either = f", or {_names(groups[0])} called an extra one" if len(groups[0]) == len(ahead) else ""
    return ahead, f"may have skipped a collective{either}"


def _waiting_groups(cores: list[Sighting], is_whole_job: bool) -> list[list[Sighting]]:
    """Group the cores that wait in one place. The group that is furthest behind comes first."""
    groups = collections.defaultdict(list)
    for core in cores:
        # The writer waits for its rows while the others run ahead. If all wait for another host, the line is chance.
        if not any(frame.is_ours and frame.name == "read" for frame in core.stack):
            groups[core.position, core.place if is_whole_job else None].append(core)
    return sorted(groups.values(), key=lambda group: (group[0].position, _lines(group[0])))


def _lines(core: Sighting) -> list[int]:
    """Order two stacks of one step: where they part, the lower line has come first."""
    return [frame.line for frame in reversed(core.stack) if not frame.is_ours]


def _has_passed(core: Sighting, waiting: Sighting) -> bool:
    return core.position > waiting.position and core.frozen_in is None and bool(core.stack)


def _names(cores: list[Sighting]) -> str:
    more = f" and {len(cores) - MOST_NAMES} more" if len(cores) > MOST_NAMES else ""
    return f"{'core' if len(cores) == 1 else 'cores'} {', '.join(str(one.ordinal) for one in cores[:MOST_NAMES])}{more}"


def _verb(cores: list[Sighting]) -> str:
    return "is" if len(cores) == 1 else "are"


def _where(cores: list[Sighting]) -> str:
    first, last = min(core.step for core in cores), max(core.step for core in cores)
    lines = " and ".join(list(dict.fromkeys(core.place for core in cores))[:3])
    return f"at step {first}, in {lines}" if first == last else f"at steps {first} to {last}, in {lines}"


def _state(cores: list[Sighting], world: int) -> str:
    wait, doing = "waits" if len(cores) == 1 else "wait", {core.doing for core in cores}
    if doing == {WAIT}:
        return f"{wait} {'for its device' if world == 1 else 'in a collective'} {_where(cores)}"
    if doing == {DATA}:
        return f"{wait} for the data loader {_where(cores)}"
    return f"{_verb(cores)} {_where(cores)}"


def before_start(launchers: list[Sighting], arrivals: str | None) -> str:
    """Return the verdict on a job of which no core has begun."""
    if arrivals is not None:
        return f"the job has not started: {arrivals}"
    where = " and ".join(dict.fromkeys(launcher.place for launcher in launchers))
    return f"the job has not started: no core has arrived, and the main process is in {where}"


def report(first_line: str, when: str, cores: list[Sighting]) -> str:
    """Return the verdict, followed by each group of cores with its stack."""
    lines, groups = [first_line, when], collections.defaultdict(list)
    for core in cores:
        # Without our own wrappers, in which the writer waits at another line than the other cores.
        groups[tuple(frame for frame in core.stack if not frame.is_ours)].append(core)
    for stack, group in groups.items():
        names = (f"core {one.ordinal} at step {one.step}" if one.ordinal >= 0 else "a main process" for one in group)
        lines += ["", ", ".join(names)]
        for frame in reversed(stack[:MOST_FRAMES]):
            lines += [f'  File "{frame.file}", line {frame.line}, in {frame.name}', f"    {frame.source[:120]}"]
    return "\n".join(lines) + "\n"
