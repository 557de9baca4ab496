"""What the commands share: options, the engine, progress and the report."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import PurePath
from typing import Any

from gpuflow_workers.devices.probe import gpu_count
from gpuflow_workers.support.settings import DEVICES
from gpuflow_workers.support.urls import Redacted

from ..engine.engine import Engine, configured_device
from ..engine.titles import job
from ..io.output import check_not_input, check_output
from ..linalg import Info
from ..observe.progress import progress


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def file_name(text: str) -> str:
    """A path or URL, which can be shown anywhere: only the readers see a URL's secrets."""
    if not text:  # An unset shell variable must not pass for an option that was left out.
        raise argparse.ArgumentTypeError("the name is empty")
    return Redacted(text)


def add_layout_arguments(parser: argparse.ArgumentParser, table: str) -> None:
    parser.add_argument(
        "--separator",
        metavar="S",
        help=f"in {table}: tab, space or a mark such as ';' (default: found from the contents)",
    )
    parser.add_argument(
        "--skip-rows",
        type=int,
        metavar="N",
        help=f"the lines above the table in {table} (default: those that are clearly titles)",
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=file_name, metavar="FILE", help="write the result as .npy, .mtx or .csv"
    )
    parser.add_argument("--device", choices=DEVICES, default="auto")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--workers",
        type=positive,
        metavar="N",
        help="start N workers (default: one for each GPU, if there are several)",
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def check_out(out: str | None, *inputs: str | None) -> None:
    if out:
        check_output(out)
        for source in filter(None, inputs):
            check_not_input(out, source)


def open_engine(arguments: argparse.Namespace) -> Engine:
    device, workers = configured_device(arguments.device), arguments.workers
    if not (workers or arguments.scheduler) and device in ("auto", "cuda") and gpu_count() > 1:
        workers = gpu_count()
    return Engine(arguments.scheduler, workers=workers, device=device)


@contextmanager
def watched(source: str) -> Iterator[None]:
    """Names the jobs inside after their input, and shows their progress on a terminal."""
    with job(PurePath(source).name), progress() if sys.stderr.isatty() else nullcontext():
        yield


def report(
    arguments: argparse.Namespace, engine: Engine, info: Info | str, seconds: float, **details: Any
) -> None:
    """What does not converge, but simply ends, has a summary in place of an `Info`."""
    if not arguments.json:
        workers = f", {engine.workers} workers" * (engine.workers > 1)
        print(info if isinstance(info, str) else info.summary)
        print(f"{seconds:.3g} s on {engine.device}{workers}, set-up included")
        return
    run = {"seconds": seconds, "device": engine.device, "workers": engine.workers}
    ended = {} if isinstance(info, str) else ending(info) | {"advice": info.advice}
    print(json.dumps(ended | run | details))


def ending(info: Info) -> dict[str, Any]:
    return {
        "converged": info.converged,
        "reason": info.reason,
        "iterations": info.iterations,
        "residual": finite_or_none(info.residual),
    }


def finite_or_none(number: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return number if math.isfinite(number) else None
