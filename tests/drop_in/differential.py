"""Runs one script with the stock logger and with ours, and compares all that a user can see of the two.

A script is Python source, which ``either_logger.py`` runs in one CPU process. It has ``Logger`` and that file's
other names. As at a prompt, the value of each top-level expression is seen, and so are the attributes of ``logger``.
"""

import contextlib
import dataclasses
import json
import random
import re
import textwrap
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict
from harness import Job, without_times

from lightning_wandb_xla.testing import LocalServer, read_runs
from lightning_wandb_xla.testing.reader import _records

ABSENT = "<absent>"
_ARBITRARY = {
    # wandb makes these up afresh: a start time, and the random parts of an artifact's address and name.
    r"\d{8}_\d{6}": "<time>",
    r"(wandb-client-artifact://)\w+": r"\1",
    r"(run-<id>-\w+?)-[\w-]{6}\b": r"\1",
    r" at 0x[0-9a-f]+>": ">",  # an object's address, in its repr
    # The step in a media file's name, which docs/moving.rst lists under "Sending".
    r"(media/[\w/.-]+?)_\d+_([0-9a-f]{20})": r"\1_\2",
}


class Script(NamedTuple):
    source: str
    #: Each place where the two differ, with the stock logger's value and ours.
    differs: dict[str, tuple[object, object]] = {}
    #: The stock logger's exit code. A script that broke early under both would otherwise compare as equal.
    code: int = 0
    online: bool = False
    eager: bool = True


def compare(folder, script):
    """The places where the two loggers differ, each with the stock logger's value and ours."""
    file = folder / "script.py"
    file.write_text(textwrap.dedent(script.source))
    with contextlib.ExitStack() as stack:
        started = []
        for kind in ("stock", "ours" if script.eager else "lazy"):
            server = stack.enter_context(LocalServer()) if script.online else None
            env = server.env if server else {"WANDB_API_KEY": "0" * 40}  # made up, since a real job always has one
            (folder / kind / "work").mkdir(parents=True)
            started.append((Job(folder / kind, "either_logger.py", kind, file, env=env), server))
        for (job, _), code in zip(started, (script.code, None), strict=True):
            job.wait(code)
        return dict(differences(*(_seen(job, server, script.source) for job, server in started)))


def differences(stock, ours, place=""):
    """Of lists of unequal length it gives the lengths. ``1``, ``1.0`` and ``True`` all differ, and NaN equals NaN."""
    if isinstance(stock, dict) and isinstance(ours, dict):
        for key in {**stock, **ours}:
            yield from differences(stock.get(key, ABSENT), ours.get(key, ABSENT), f"{place}/{key}")
    elif isinstance(stock, list) and isinstance(ours, list):
        if len(stock) != len(ours):
            yield f"{place[1:]}/length", (len(stock), len(ours))
        for index, pair in enumerate(zip(stock, ours, strict=True) if len(stock) == len(ours) else ()):
            yield from differences(*pair, f"{place}/{index}")
    elif repr(stock) != repr(ours):
        yield place[1:], (stock, ours)


def _seen(job, server, source):
    work = job.folder / "work"
    on_disk = read_runs(work)
    generated = {run.id for run in on_disk if run.id not in source}

    def steady(value):
        text = json.dumps(value, sort_keys=True).replace(str(work), "<work>")
        for run_id in generated:
            text = text.replace(run_id, "<id>")
        for pattern, replacement in _ARBITRARY.items():
            text = re.sub(pattern, replacement, text)
        return text

    def in_order(runs):
        runs = [json.loads(steady(run)) for run in runs]
        return sorted(runs, key=lambda run: (run["name"], run["id"], json.dumps(run["history"])))

    values = {}
    for note in job.notes("value"):
        values[next(key for n in range(99) if (key := note["of"] + "'" * n) not in values)] = note["value"]
    return {
        "exit code": job.process.returncode,
        "runs": in_order(_contents(run) | _on_disk(run) for run in on_disk),
        "server": in_order(_contents(run) for run in (server.runs if server else ())),
        "disk": json.loads(steady(_files(work, r"(^|/)wandb/(latest-run|debug|(offline-)?run-)"))),
        **json.loads(steady(values)),
    }


def _contents(run):
    """Of the console it takes the script's own lines, since the two loggers give different warnings."""
    found = {name: value for name, value in dataclasses.asdict(run).items() if name != "path"}
    summary = without_times([run.summary])[0]
    summary.pop("_wandb", None)
    return found | {
        "history": without_times(run.history),
        "summary": summary,
        "files": {name: True for name in run.files if name != "output.log"},
        "console": [line for line in run.console if line.startswith("script: ")],
    }


def _on_disk(run):
    """``metrics`` are the calls of ``define_metric``, which choose each chart's x-axis. ``wandb sync`` obeys
    ``resume``.
    """
    records = list(_records(next(run.path.glob("*.wandb"))))
    found = [record.metric for record in records if record.HasField("metric")]
    resume = next(getattr(record.run, "resume", None) for record in records if record.HasField("run"))
    # wandb 0.28 also stores what a pattern has matched, in any order.
    metrics = [MessageToDict(metric) | {"Info": None} for metric in found if not metric.expanded_from_glob]
    files = _files(run.path / "files", "^output.log$")
    return {"folder": str(run.path), "disk": files, "metrics": metrics, "resume": resume}


def _files(folder, less):
    paths = (str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
    return {path: True for path in paths if not re.search(less, path)}


# Random scripts. They keep clear of the listed differences, so any difference is a fault.

_ARGUMENTS = {
    "name": ["'named'", "'ü 1'", "None"],
    "save_dir": ["'out'", "Path('a/b')", "None", "os.path.abspath('whole')"],
    "version": ["'by-version'", "None", "''"],
    "id": ["'by-id'", "None"],
    "project": ["'p'", "None", "''"],
    "prefix": ["'pre'", "''", "None"],
    "log_model": ["True", "'all'", "False", "None"],
    "checkpoint_name": ["'weights'", "None"],
    "add_file_policy": ["'immutable'"],
    "anonymous": ["None", "False"],
    "entity": ["'team'", "None"],
    "group": ["'g'", "None"],
    "job_type": ["'train'", "None"],
    "tags": ["['a', 'b']", "('a',)", "[]", "None"],
    "notes": ["'a note'", "None"],
    "mode": ["'offline'", "None"],
    "config": ["{'lr': 1, 'deep': {'a': [1, (2,)]}}", "Namespace(depth=3)", "{'path': Path('x')}", "{}", "None"],
    "config_exclude_keys": ["['lr']"],
    "resume": ["'allow'", "'never'", "None"],
    "reinit": ["'finish_previous'", "None"],
    "settings": ["wandb.Settings(quiet=True)", "{'silent': True}", "None"],
}
_VALUES = [
    *("1", "0.5", "True", "None", "'text'", "float('nan')", "float('inf')", "2**40", "[1, 2.5]", "(1, 2)"),
    *("{'a': {'b': 1}}", "np.float32(1.5)", "np.int64(3)", "np.arange(3)", "np.arange(99.0)", "torch.tensor(2)"),
    *("torch.tensor(0.1)", "torch.ones(1)", "torch.ones(2, 2)", "torch.tensor(0.5, dtype=torch.bfloat16)"),
    *("torch.tensor(True)", "torch.ones(()).requires_grad_() * 2", "wandb.Histogram([1, 2, 3])"),
]
_PLAIN_VALUES = _VALUES[:5] + ["[1, 2.5]", "{'a': {'b': 1}}", "np.float32(1.5)", "torch.tensor(2)"]
_CALLS = [
    *["logger.log_metrics({{{key}: {value}, 'n': {n}}}, {step})"] * 4,
    "logger.log_metrics({{}}, {step})",
    "logger.log_hyperparams({{{key}: {value}, 'function': len, 'path': Path('x')}})",
    "logger.log_hyperparams(Namespace(n={n}))",
    "logger.log_image('image', [np.full((4, 4, 3), {n}, np.uint8)], {step}, caption=['c'])",
    "logger.log_table('table{n}', ['a', 'b'], [[{n}, 'x']], step={step})",
    "logger.log_text(key='text{n}', columns=['a'], data=[['{n}']])",
    "logger.experiment.log({{{key}: {value}}})",
    "logger.experiment.log({{{key}: {value}}}, commit=False)",
    "logger.experiment.log({{{key}: {value}}}, step={n} * 3)",
    "logger.experiment.summary[{key}] = {plain}",
    "logger.experiment.summary.update({{'best': {n}}})",
    "logger.experiment.summary.get('n'), logger.experiment.step",
    "logger.experiment.config.update({{'c{n}': {plain}}})",
    "dict(logger.experiment.config)",
    "logger.experiment.name = 'renamed{n}'",
    "logger.experiment.tags += ('t{n}',)",
    "logger.experiment.notes = 'note {n}'",
    "logger.experiment.name, logger.experiment.tags, logger.experiment.project",
    "os.path.abspath(logger.experiment.dir)",
    "logger.experiment.define_metric('n', summary='max')",
    "Path('f{n}.txt').write_text('x'), len(logger.experiment.save('f{n}.txt', policy='now'))",
    "fit(logger, log_every_n_steps={n} % 3 + 1).log_dir",
    "fit(logger, max_epochs=2, **saving(filename='{n}-{{epoch}}', monitor='val', save_top_k={top})).log_dir",
    "common.trainer(logger).test(Model(), verbose=False)",
    "logger.finalize('success')",
    "logger.save()",
]
#: Until its first use the stock logger has no run, so these would show that ours is eager.
_LATER_CALLS = [
    "attributes(logger)",
    "print('script: {n}')",
    "wandb.log({{{key}: {value}}})",
    "wandb.config.update({{'w{n}': {plain}}})",
    "wandb.summary['w'] = {plain}",
    "wandb.run is logger.experiment",
    "copy.deepcopy(logger).log_metrics({{'copied': {n}}}, {step})",
    "pickle.loads(pickle.dumps(logger)).version",
]
_ENDINGS = ["", "wandb.finish()", "logger.experiment.finish()", "wandb.finish(exit_code=2)", "wandb.teardown()"]


def random_script(seed, calls=25):
    pick = random.Random(seed)
    arguments = [f"{name}={pick.choice(values)}" for name, values in _ARGUMENTS.items() if pick.random() < 0.4]
    lines, has_run, eager = [f"logger = Logger({', '.join(arguments)})"], False, pick.random() < 0.7
    lines += [] if eager else ["attributes(logger)"]
    for n in range(calls):
        call = pick.choice(_CALLS + _LATER_CALLS * has_run)
        has_run |= not call.startswith(("logger.finalize", "logger.save"))
        fields = {"key": ["'a'", "'b/c'", "'d.e'"], "value": _VALUES, "plain": _PLAIN_VALUES}
        fields |= {"step": [None, 0, n], "top": [1, 2, -1]}
        lines.append(call.format(n=n, **{name: pick.choice(values) for name, values in fields.items()}))
    return Script("\n".join([*lines, pick.choice(_ENDINGS)]), eager=eager)
