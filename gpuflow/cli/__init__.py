"""The `gpuflow` command."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from gpuflow_workers import __version__
from gpuflow_workers.contract.errors import Error, WorkerLost
from gpuflow_workers.support.urls import redact

from . import components, eigs, info, pagerank, paths, solve

COMMANDS = solve, eigs, pagerank, components, paths, info
BAD_INPUT, FAILED, INTERRUPTED, CLOSED_PIPE = 2, 3, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {redact(message)} (see --help)\n")


def _show_warning(message: Warning | str, *source: object, **more: object) -> None:
    from tqdm import tqdm

    tqdm.write(f"gpuflow: warning: {message}", sys.stderr)  # above any progress bar


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the modules last as long as the command, so no collection need search them
        gc.freeze()
    parser = _Parser(
        prog="gpuflow",
        description="Sparse solves, eigenvalues and graph algorithms on GPUs and Dask clusters.",
        epilog="Exit status: 0 converged, 1 not converged, 2 bad input, 3 lost a worker or memory.",
    )
    parser.add_argument("--version", action="version", version=f"gpuflow {__version__}")
    commands = parser.add_subparsers(required=True, title="commands")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[-1]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except (Error, MemoryError) as error:
        cause = f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)
        print("gpuflow:", *cause.splitlines(), file=sys.stderr)
        return FAILED if isinstance(error, WorkerLost | MemoryError) else BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As after `| head`. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
