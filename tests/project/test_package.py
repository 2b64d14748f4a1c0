"""The package as a whole: what it offers, what importing it costs, and how its parts depend on each other."""

import ast
import graphlib
import json
import re

import common
import pytest
from harness import ROOT, Job, xla

from lightning_wandb_xla.session import Session

PACKAGE = ROOT / "lightning_wandb_xla"
LAYERS = [
    "deadline",
    "nested",
    "notices",
    "upstream",
    "ranks",
    "job",
    "run",
    "metrics",
    "diagnosis",
    "features",
    "session",
    "compat",
    "adapter",
]
#: Pickles of format 1 name these. They stand above every part, and nothing imports them.
FORMAT_1 = {"run.birth", "run.handle", "run.standin"}
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip("."): file
    for file in PACKAGE.rglob("*.py")
}

BYSTANDER = """
import json, signal, sys, threading
import lightning as L, pytorch_lightning as pl
def state():
    return [L.pytorch.trainer.call._call_and_handle_interrupt, threading.Thread.start, signal.getsignal(15)]
before = state()
callbacks = [*L.Trainer(accelerator="cpu").callbacks, *pl.Trainer(accelerator="cpu").callbacks]
callbacks += L.Fabric(accelerator="cpu")._callbacks
modules = sorted(name for name in sys.modules if name.startswith(("wandb", "lightning_wandb")))
print(json.dumps([modules, state() == before, [c for c in map(repr, callbacks) if "wandb" in c]]))
"""


def test_a_process_that_constructs_no_logger_is_unchanged(tmp_path):
    output = Job(tmp_path, BYSTANDER, prefix=["-c"]).wait().output
    assert json.loads(output.splitlines()[-1]) == [["lightning_wandb_xla", "lightning_wandb_xla._factories"], True, []]
    assert "entry point" not in output


def test_importing_the_package_imports_nothing_else(tmp_path):
    script = "import importlib, sys; n = len(sys.modules); import lightning_wandb_xla._factories"
    script += "; print(len(sys.modules) - n)"
    assert Job(tmp_path, script, prefix=["-c"]).wait().output == "2\n"


def imported(module, source):
    """The package's modules that the source imports, in any form and at any depth, with or without TYPE_CHECKING."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = f"{PACKAGE.name}.{module}".rstrip(".").split(".")
            package = package if MODULES[module].stem == "__init__" else package[:-1]
            base = ".".join([*(package[: len(package) + 1 - node.level] if node.level else []), node.module or ""])
            names += [f"{base.strip('.')}.{alias.name}" for alias in node.names]
    ours = [name.partition(".")[2] for name in names if name.partition(".")[0] == PACKAGE.name]
    return {name if name in MODULES else name.rpartition(".")[0] for name in ours}


def faults(graph):
    def height(module):
        part = module.partition(".")[0]
        if part in ("testing", "__main__"):
            return len(LAYERS) + 1
        if part == "_factories":  # it imports nothing until a logger exists
            return 0
        return LAYERS.index(part) if part in LAYERS and module not in FORMAT_1 else len(LAYERS)

    found = [f"{one} imports {other}" for one in graph for other in graph[one] if height(other) > height(one)]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a circle: {error.args[1]}")
    return found


GRAPH = {module: imported(module, file.read_text()) for module, file in MODULES.items()}


def test_imports_point_down_and_form_no_circle():
    assert faults(GRAPH) == [] and "run.rows" in GRAPH["metrics.recorder"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("from lightning_wandb_xla import testing", "run.rows imports testing"),
        ("from lightning_wandb_xla import XlaSafeWandbLogger", "run.rows imports "),
        ("import lightning_wandb_xla.metrics.values", "run.rows imports metrics.values"),
        ("from ..session import state", "run.rows imports session.state"),
        ("from lightning_wandb_xla.run.handle import Handle", "run.rows imports run.handle"),
        ("if TYPE_CHECKING:\n from lightning_wandb_xla.run.connection import Connection", "a circle"),
        ("def late():\n from . import connection", "a circle"),
    ],
)
def test_a_wrong_import_is_found(line, fault):
    assert faults({**GRAPH, "run.rows": imported("run.rows", line)})[0].startswith(fault)


INTERFACE = {name for name in vars(Session) if not name.startswith("_")}


def reaches_into_session(module, source):
    """Uses of a session that are not its interface, and imports of what lies behind that."""
    found = [name for name in imported(module, source) if name.startswith("session.")]
    for node in ast.walk(ast.parse(source)):
        is_of_session = isinstance(node, ast.Attribute) and re.search(r"(\b|_)(session|held)$", ast.unparse(node.value))
        if is_of_session and node.attr not in INTERFACE:
            found.append(ast.unparse(node))
    return found


def test_code_outside_session_uses_its_small_interface_alone():
    outside = {module: file.read_text() for module, file in MODULES.items() if not module.startswith("session")}
    found = {module: reaches_into_session(module, source) for module, source in outside.items()}
    assert {module: uses for module, uses in found.items() if uses} == {"compat.format1": ["session.stored"]}
    assert len(INTERFACE) <= 17
    wrong = "self._session._context.folder; session.parts; session.log(row); from ..session import opener"
    assert len(reaches_into_session("adapter.logger", wrong)) == 3


def bare_note_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and re.search(
            r"folder\.(post|read|has|is_r|claim|take|remove)", ast.unparse(node.func)
        ):
            yield from (ast.unparse(one) for one in node.args[:1] if isinstance(one, ast.Constant | ast.JoinedStr))


def test_each_kind_of_note_is_named_in_one_place():
    assert [name for file in MODULES.values() for name in bare_note_names(file.read_text())] == []
    assert list(bare_note_names('self._folder.post(f"a-{b}", 1); folder.has(notes.RUN)')) == ["f'a-{b}'"]


@pytest.mark.parametrize(("setup", "layout"), [xla("tpu", "2x2", slow=True), ("ddp_fork", None)])
def test_pytorch_lightning_alone_and_mixed(tmp_path, setup, layout):
    job = Job(tmp_path, "pytorch_lightning_alone.py", setup, layout=layout).wait()
    note = job.note("own")
    assert (note["callbacks"], note["is_stock"], note["imported_lightning"]) == (1, True, False)
    for way in ("own", "mixed", "reversed"):
        assert (job.run(way).series("tag"), job.run(way).exit_code) == (common.tags(4), 0)
    assert len(job.run("own").series("gradients/linear.bias")) == 1
