"""The command ``show``: prints what the runs below a folder hold."""

import sys
import textwrap

from lightning_wandb_xla.testing.reader import Run, read_runs


def main(folder: str) -> int:
    runs = read_runs(folder)
    if not runs:
        sys.exit(f"There is no run below {folder!r}. Name the logger's save_dir, or the folder that the script ran in.")
    print("\n\n".join(map(describe, runs)))
    return 0


def describe(run: Run) -> str:
    state = {None: "not finished", 0: "finished"}.get(run.exit_code, "preempted" if run.preempted else "failed")
    lines = [f"Run {run.id}: {state}, exit code {run.exit_code}, {len(run.history)} rows", f"folder: {run.path}"]
    lines += [f"{key}: {run.summary[key]}" for key in ("failure", "lost_rows") if run.summary.get(key)]
    for title, name in (("findings", "health.txt"), ("stalls", "stall.txt")):
        for file in run.path.glob(f"files/{name}"):  # type: ignore[union-attr]  # it was read from disk
            lines += [f"{title}:", textwrap.indent(file.read_text().strip(), "  ")]
    last = {key: value for row in run.history for key, value in row.items() if not key.startswith("_")}
    lines.append("last values:")
    for key, value in sorted(last.items()):
        if isinstance(value, dict):  # media or a histogram
            value = f"<{value.get('_type', 'dict')}>"
        lines.append(f"  {key:40} {value!s:.80}")
    return "\n".join(lines)
