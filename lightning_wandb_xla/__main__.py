"""``python -m lightning_wandb_xla``."""

import argparse
import sys

from lightning_wandb_xla.testing import check as self_check
from lightning_wandb_xla.testing.emulator import host, launch
from lightning_wandb_xla.testing.emulator.machine import Machine

#: The fields of a ``Machine`` that are options, and their help.
_SETTINGS = {
    "hosts": "how many hosts; with several, each works in ./host<N>",
    "slices": "how many slices the hosts form, for multislice",
    "first_core": "the position of ordinal 0, counted over all hosts",
    "timeout": "seconds that a core waits in a collective",
    "device_time": "seconds that each step's graph takes",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lightning_wandb_xla")
    commands = parser.add_subparsers(dest="command", required=True)

    emulate = commands.add_parser("emulate", help="run an unchanged script on an emulated TPU")
    emulate.add_argument("--layout", default="v3-8", help="v2-8, v3-8 (the default), v4-8, v5e-8, or PxT as in 2x2")
    for name, text in _SETTINGS.items():
        default = getattr(Machine, name)
        emulate.add_argument("--" + name.replace("_", "-"), type=type(default), default=default, help=text)
    emulate.add_argument("--diagnose", action="store_true", help="name what would slow or spoil training; exit with 1")
    emulate.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    emulate.add_argument("script")
    emulate.add_argument("arguments", nargs=argparse.REMAINDER)

    check = commands.add_parser("check", help="train briefly on every core, and test each guarantee")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument("--online", action="store_true", help="upload the run, to test your login too")

    options = parser.parse_args()
    if options.command == "check":
        return self_check.main(options.json, options.online)
    try:
        tpu = Machine.of(options.layout, **{name: getattr(options, name) for name in _SETTINGS})
        host.require_torch_xla()
    except (ValueError, ModuleNotFoundError) as error:
        emulate.error(str(error))
    return launch.run(tpu, [options.script, *options.arguments], options.is_module, options.diagnose)


if __name__ == "__main__":
    sys.exit(main())
