"""The commands: ``python -m lightning_wandb_xla``, or ``lightning-wandb-xla``.

Each imports only what it needs, since ``run`` must not import torch before the script has set its variables.
"""

import argparse
import os
import sys

from lightning_wandb_xla import drop_in
from lightning_wandb_xla.util import frames, process

#: The fields of an emulated machine that are options, with their types and their help.
_MACHINE = {
    "--hosts": (int, "how many hosts; with several, each works in ./host<N>"),
    "--slices": (int, "how many slices the hosts form, for multislice"),
    "--first-core": (int, "the position of ordinal 0, counted over all hosts"),
    "--timeout": (float, "seconds that a core waits in a collective"),
    "--device-time": (float, "seconds that each step's graph takes"),
}


def place(text: str) -> str:
    if not frames.is_path_or_line(text):
        raise argparse.ArgumentTypeError(f"give PATH or PATH:LINE, not {text!r}")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"give 1 or more, not {text}")
    return int(text)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-wandb-xla")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    run = add("run", "run a script with our logger in the place of each WandbLogger")
    for flag in ("--health", "--per-core", "--eager", "--defer-metrics"):
        run.add_argument(flag, action=argparse.BooleanOptionalAction, help="as the logger's option")
    run.add_argument("--stall-timeout", type=positive, metavar="SECONDS")
    run.add_argument("--watch-model", choices=["gradients", "parameters", "all"])
    run.add_argument("--watch-log-freq", type=positive, metavar="STEPS")
    run.add_argument("--resume-from-checkpoint", metavar="PATH")

    add("show", "print what each run below a folder holds").add_argument("folder")

    emulate = add("emulate", "run an unchanged script on an emulated TPU")
    emulate.add_argument("--layout", default="v3-8", help="v2-8, v3-8 (the default), v4-8, v5e-8, or PxT as in 2x2")
    for flag, (kind, text) in _MACHINE.items():
        emulate.add_argument(flag, type=kind, help=text)
    emulate.add_argument("--diagnose", action="store_true", help="name what would slow or spoil training")
    emulate.add_argument("--steps", type=positive, help="end the script after so many steps and a short validation")
    emulate.add_argument("--json", type=os.path.abspath, metavar="FILE", help="also write the findings there")

    for command in (run, emulate):
        command.add_argument("--ignore", type=place, action="append", metavar="PATH[:LINE]", help="ignore its findings")
        command.add_argument("-m", dest="is_module", action="store_true", default=False, help="run a module")
        command.add_argument("script")
        command.add_argument("arguments", nargs=argparse.REMAINDER, default=[])

    check = add("check", "train briefly on every core, and test each guarantee")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument("--online", action="store_true", help="upload the run, to test your login too")
    return parser


def main() -> int:
    parser = _make_parser()
    options = vars(parser.parse_args())
    name = options.pop("command")
    if name == "check":
        from lightning_wandb_xla.testing import check

        return check.main("json" in options, "online" in options)
    if name == "show":
        from lightning_wandb_xla.testing import show

        return show.main(options["folder"])
    command, is_module = [options.pop("script"), *options.pop("arguments")], options.pop("is_module")
    if name == "run":
        if "ignore" in options:
            options["health"] = options.pop("ignore")
        flags = [flag for flag in sys.argv[1 : -len(command)] if flag != "-m"]
        run_script = process.prepare_script(command, is_module)
        drop_in.install(**options)
        drop_in.run_ranks_alike(flags)
        run_script()
        return 0
    from lightning_wandb_xla.testing.emulator import host, launch, machine

    diagnosis = {key: options.pop(key) for key in options.keys() & {"diagnose", "steps", "json", "ignore"}}
    if diagnosis and "diagnose" not in diagnosis:
        parser.error(f"--{min(diagnosis)} needs --diagnose")
    try:
        tpu = machine.Machine.of(**options)
        host.require_torch_xla()
    except (ValueError, ModuleNotFoundError) as error:
        parser.error(str(error))
    return launch.run(tpu, command, is_module, diagnosis)


if __name__ == "__main__":
    sys.exit(main())
