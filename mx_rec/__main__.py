"""`mxrec`, also run as `python -m mx_rec`."""

import argparse
import importlib
import sys
from typing import Optional, Sequence

from mx_rec import __version__

_COMMAND_MODULES = {
    "run": "mx_rec.cli.run_command",
    "inspect": "mx_rec.cli.inspect_command",
    "doctor": "mx_rec.cli.doctor_command",
}


def main(argv: Optional[Sequence[str]] = None) -> int:
    """Runs a command, and returns its exit status.

    Args:
        argv: The arguments after the program's name. None selects those of `sys.argv`.
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("mxrec", description="Tools for mx_rec's embedding tables.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    # Only the requested command is imported, so that `run` and `doctor` load none of the libraries of `inspect`.
    commands = [argv[0]] if argv and argv[0] in _COMMAND_MODULES else list(_COMMAND_MODULES)
    for command in commands:
        importlib.import_module(_COMMAND_MODULES[command]).add_command(subparsers)
    arguments = parser.parse_args(argv)
    return int(arguments.execute(arguments))


if __name__ == "__main__":
    sys.exit(main())
