"""The `ringlet` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(arguments)`, which returns
the exit status. Only the one that is asked for is imported, so none pays for another's imports.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from ringlet._core import __version__

_SUBCOMMANDS = {
    "bench": "time collectives on this machine, or on a cluster under torchrun",
    "doctor": "describe this installation and test it, under torchrun across all hosts",
    "run": "start a script's ranks, and start again those that are killed",
    "status": "see into a job that runs or is stuck, from any of its hosts",
    "store": "serve a store that outlives any rank",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="ringlet")
    parser.add_argument("--version", action="version", version=f"ringlet {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
