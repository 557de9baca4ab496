"""Runs every benchmark that this machine can run, and writes their tables as Markdown.

python examples/benchmarks/all.py [NAME ...] [--device cuda] [--quick]

Each runs in a process of its own. The report is rewritten as each ends, and says what was skipped
and why. The exit status is 1 if any failed. The benchmarks are listed in suite.py.
"""

import argparse
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from dask.system import CPU_COUNT
from measure import option_parser
from suite import BENCHMARKS, PACKAGES, Machine
from tqdm import tqdm

from gpuflow_workers.devices.facts import facts
from gpuflow_workers.devices.probe import gpu_count
from gpuflow_workers.support.host_memory import memory_limit

ROOT = Path(__file__).parents[2]
ERROR_LINES = 30
QUICK = """**This is the quick form.** It has a few smaller problems and fewer repeats. Its answers
are checked, but its figures are rough, and are not comparable with the manual's."""
DISTURBED = "**The times are disturbed**, since up to {} benchmarks ran side by side."


class Outcome(NamedTuple):
    verdict: str
    seconds: float | None = None
    """None if it has not run."""
    tables: str = ""
    errors: str = ""

    @property
    def failed(self):
        return self.verdict.startswith("failed")


def this_machine():
    """What it has to run benchmarks with, and its description."""
    machine = Machine(gpu_count(), CPU_COUNT, memory_limit() / 1e9)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = "unknown"
    with suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        commit = subprocess.check_output(git, cwd=ROOT, stderr=subprocess.DEVNULL, text=True)
    description = {
        "date": time.strftime("%Y-%m-%d"),
        "commit": commit.strip(),
        "system": platform.platform(),
        "processor": processor[1] if processor else platform.machine(),
        "memory": f"{machine.gigabytes:.0f} GB",
        **facts(CPU_COUNT, range(machine.gpus)),
    }
    del description["kernel cache"]  # it has the user's name, and the report is for passing on
    for package in PACKAGES.values():
        with suppress(metadata.PackageNotFoundError):
            description[package] = metadata.version(package)
    return machine, description


def run(benchmark, options, stopping):
    """Its process has a group of its own, so that its workers end with it."""
    with tempfile.TemporaryFile() as tables, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            benchmark.arguments(options.quick, options.given),
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"} | benchmark.env,
            stdin=subprocess.DEVNULL,
            stdout=tables,
            stderr=errors,
            process_group=0,
        )
        while (status := process.poll()) is None and not stopping.wait(0.02):
            if time.perf_counter() - start > options.limit:
                break
        seconds = time.perf_counter() - start
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        verdicts = {0: "passed", None: f"failed: stopped at the limit of {options.limit:g} s"}
        verdict = verdicts.get(status, f"failed with status {status}")
        return Outcome(verdict, seconds, text_of(tables), text_of(errors))


def text_of(file):
    file.seek(0)
    return re.sub(r"\n{3,}", "\n\n", file.read().decode(errors="replace")).strip()


def report(benchmarks, outcomes, description, options):
    """Its paragraphs."""
    yield "# gpuflow's benchmarks"
    if options.quick:
        yield QUICK
    if options.jobs > 1:
        yield DISTURBED.format(options.jobs)
    yield "\n".join(f"- {name}: {fact}" for name, fact in description.items())
    summary = ["| Benchmark | Outcome | Seconds |", "| --- | --- | ---: |"]
    for name, outcome in outcomes.items():
        seconds = "" if outcome.seconds is None else f"{outcome.seconds:.0f}"
        summary.append(f"| {name} | {outcome.verdict} | {seconds} |")
    yield "\n".join(summary)
    for benchmark in benchmarks:
        if (outcome := outcomes[benchmark.name]).seconds is not None:
            _, script, *rest = benchmark.arguments(options.quick, options.given)
            settings = [f"{name}={value}" for name, value in benchmark.env.items()]
            command = shlex.join([*settings, "python", os.path.relpath(script, ROOT), *rest])
            yield from (f"## {benchmark.name}", f"```sh\n{command}\n```", outcome.tables)
            if outcome.failed:
                last = "\n".join(outcome.errors.splitlines()[-ERROR_LINES:])
                yield f"**It {outcome.verdict}.**\n\n```text\n{last}\n```"


def run_all(benchmarks, machine, description, options):
    """Returns the outcomes, by name."""

    def write():
        paragraphs = filter(None, report(benchmarks, outcomes, description, options))
        options.out.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")

    outcomes, runnable = {}, []
    for each in benchmarks:
        if lacks := ", ".join(each.lacks(machine, options.quick, options.given)):
            outcomes[each.name] = Outcome(f"skipped: needs {lacks}")
            print(f"{each.name} {outcomes[each.name].verdict}")
        else:
            outcomes[each.name] = Outcome("not finished")
            runnable.append(each)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    write()
    pool, stopping = ThreadPoolExecutor(options.jobs), threading.Event()
    try:
        names = {pool.submit(run, each, options, stopping): each.name for each in runnable}
        for future in tqdm(as_completed(names), total=len(names), unit="benchmark"):
            outcome = outcomes[names[future]] = future.result()
            write()
            tqdm.write(f"{names[future]} {outcome.verdict} ({outcome.seconds:.0f} s)")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stopping.set()
        pool.shutdown()
    return outcomes


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def existing(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return text


def parse(arguments, benchmarks):
    """The benchmarks that are chosen, and the options."""
    parser = option_parser(__doc__)
    add, names = parser.add_argument, ", ".join(each.name for each in benchmarks)
    add("names", nargs="*", default=["*"], help=f"patterns such as 'scaling-*', for: {names}")
    add("--device", choices=("cuda", "cpu"), help="only the benchmarks of this device")
    add("--quick", action="store_true", help="smaller problems and fewer repeats")
    add("--jobs", type=positive, default=1, help="side by side, which disturbs their times")
    add("--limit", type=float, default=1800, help="seconds for each benchmark (default: 1800)")
    add("--out", type=Path, default=ROOT / "build/benchmarks.md", help="the report")
    add("--petsc", type=existing, nargs=1, metavar="PREFIX", help="as in peers.py")
    add("--data", type=existing, nargs="+", metavar="PATH", help="matrices, as in formats.py")
    options = parser.parse_args(arguments)
    options.given = {"petsc": options.petsc, "data": options.data}
    offered = [each for each in benchmarks if options.device in (None, each.device)]
    for pattern in options.names:
        if not any(fnmatch(each.name, pattern) for each in offered):
            parser.error(f"{pattern} is none of {', '.join(each.name for each in offered)}")
    return [b for b in offered if any(fnmatch(b.name, name) for name in options.names)], options


def main(arguments=None, benchmarks=BENCHMARKS):
    chosen, options = parse(arguments, benchmarks)
    outcomes = run_all(chosen, *this_machine(), options)
    failed = [name for name, outcome in outcomes.items() if outcome.failed]
    print(f"The report is {options.out}" + f"\nFailed: {', '.join(failed)}" * bool(failed))
    return int(bool(failed))


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the benchmarks are ended too
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
