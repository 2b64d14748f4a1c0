"""Says which core holds the job up, from each core's step and stack."""

import collections
import contextlib
import linecache
import os
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

MOST_FRAMES = 40
_OURS = (str(Path(__file__).parents[2]) + os.sep, contextlib.__file__)
_LIBRARIES = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), *_OURS, "<frozen")
_COMPILING = re.compile(r"/torch/_inductor/|/torch/_dynamo/(convert_frame|output_graph)|/triton/")
_LOADING = re.compile(r"/torch/utils/data/|/parallel_loader\.py:next_item$")
#: On XLA the host waits for its device in a sync or a read, and the device waits in the collective.
_WAITING = re.compile(
    r"/torch/distributed/|/torch_xla/(torch_xla|core/xla_model)\.py|/upstream/xla\w*\.py|:_engine_run_backward$"
)
#: These have no frame of their own.
_READING = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")

COMPILE, DATA, WAIT, OTHER = "compile", "data", "wait", "other"


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Sighting(NamedTuple):
    ordinal: int
    step: int
    #: Which of two cores is ahead, also within a step.
    position: int
    #: Innermost first. Empty if the core's process did not answer.
    stack: tuple[Frame, ...]
    #: XLA is compiling a graph in the core's process.
    is_compiling: bool = False
    #: The id of its process, if native code holds the GIL there. Each of its threads has then stopped just anywhere.
    frozen_in: int | None = None

    @property
    def place(self) -> str:
        """The innermost line of the user's own code."""
        own = [frame for frame in self.stack if not frame.file.startswith(_LIBRARIES) and "-packages" not in frame.file]
        others = [frame for frame in self.stack if not frame.file.startswith(_OURS)]
        return next((f"{os.path.basename(one.file)}:{one.line}" for one in (*own, *others)), "an unknown line")

    @property
    def doing(self) -> str:
        names = [f"{frame.file}:{frame.function}" for frame in self.stack]
        is_waiting = bool(names) and bool(_WAITING.search(names[0]) or _READING.search(self.stack[0].source))
        if (self.is_compiling and is_waiting) or any(map(_COMPILING.search, names)):
            return COMPILE
        if any(map(_LOADING.search, names)):
            return DATA
        return WAIT if is_waiting else OTHER


def verdict(cores: list[Sighting], world: int) -> str:
    """Return one sentence on which core holds the job up. ``world`` counts the cores of all hosts."""
    if compiling := [core for core in cores if core.doing == COMPILE]:
        return f"{_names(compiling)} {_verb(compiling)} compiling, {_where(compiling)}; a long compile is no hang"
    suspects = _suspects(cores, world)
    others = [core for core in cores if core not in suspects]
    if not others:
        elsewhere = len(cores) < world and cores[0].doing == WAIT
        hint = "; the core that holds it up is on another host, or has left" if elsewhere else ""
        return f"{_names(cores)} {_state(cores, world)}{hint}"
    pronoun = "it" if len(suspects) == 1 else "they"
    rest = f"the other {len(others)}" if len(others) > 1 else _names(others)
    lead, is_waited_for = suspects[0].position - max(core.position for core in others), _all_wait(others)
    has_gone_on = lead >= 0 if _all_wait(suspects) else lead > 0 and suspects[0].frozen_in is None
    charge = "may have skipped a collective" if is_waited_for and has_gone_on else f"{_verb(suspects)} behind"
    return f"{_names(suspects)} {charge}: {pronoun} {_state(suspects, world)}; {rest} {_state(others, world)}"


def _suspects(cores: list[Sighting], world: int) -> list[Sighting]:
    """Return the cores furthest behind that wait for no one. If all wait, the fewest that do so in one place."""
    if busy := [core for core in cores if core.doing != WAIT]:
        first = min(core.position for core in busy)
        frozen = {core.frozen_in for core in busy if core.position == first} - {None}
        return [core for core in busy if core.position == first or core.frozen_in in frozen]
    groups = collections.defaultdict(list)
    for core in cores:
        # The writer waits for its rows while the others run ahead. If all wait for another host, the line is chance.
        if not any(frame.file.startswith(_OURS) and frame.function == "read" for frame in core.stack):
            groups[core.position, core.place if len(cores) == world else None].append(core)
    if len(groups) < 2:
        return cores
    return min(groups.values(), key=lambda group: (len(group), -group[0].position))


def _all_wait(cores: list[Sighting]) -> bool:
    return all(core.doing == WAIT for core in cores)


def _names(cores: list[Sighting]) -> str:
    return f"{'core' if len(cores) == 1 else 'cores'} {', '.join(str(core.ordinal) for core in cores)}"


def _verb(cores: list[Sighting]) -> str:
    return "is" if len(cores) == 1 else "are"


def _where(cores: list[Sighting]) -> str:
    first, last = min(core.step for core in cores), max(core.step for core in cores)
    places = " and ".join(list(dict.fromkeys(core.place for core in cores))[:3])
    return f"at step {first}, in {places}" if first == last else f"at steps {first} to {last}, in {places}"


def _state(cores: list[Sighting], world: int) -> str:
    wait = "waits" if len(cores) == 1 else "wait"
    if _all_wait(cores):
        return f"{wait} {'for its device' if world == 1 else 'in a collective'} {_where(cores)}"
    if all(core.doing == DATA for core in cores):
        return f"{wait} for the data loader {_where(cores)}"
    return f"{_verb(cores)} {_where(cores)}"


def report(cores: list[Sighting], world: int, when: str) -> str:
    """Return the verdict, followed by each group of cores with its stack."""
    lines, groups = [verdict(cores, world), when], collections.defaultdict(list)
    for core in cores:
        # Without our own wrappers, in which the writer waits at another line than the other cores.
        groups[tuple(frame for frame in core.stack if not frame.file.startswith(_OURS))].append(core)
    for stack, group in groups.items():
        lines += ["", ", ".join(f"core {core.ordinal} at step {core.step}" for core in group)]
        for frame in reversed(stack[:MOST_FRAMES]):
            lines += [f'  File "{frame.file}", line {frame.line}, in {frame.function}', f"    {frame.source[:120]}"]
    return "\n".join(lines) + "\n"
