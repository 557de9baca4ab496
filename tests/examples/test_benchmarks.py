"""The benchmarks' runner chooses, skips, goes on past a failure, and writes its report."""

import importlib
import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples/benchmarks"
SCRIPT = """
import os, sys, time
print("| table |", *sys.argv[1:], os.environ.get("SETTING"))
if sys.argv[1] == "wrong":
    sys.exit("it has the wrong answer")
if sys.argv[1] == "endless":
    time.sleep(600)
"""


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    module = importlib.import_module("all")
    machine = module.Machine(gpus=1, cores=2, gigabytes=8)
    monkeypatch.setattr(module, "this_machine", lambda: (machine, {"commit": "abc1234"}))
    return module


@pytest.fixture
def run(runner, tmp_path):
    """Gives the exit status and the report."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    make, out = importlib.import_module("suite").Benchmark, tmp_path / "new/report.md"
    benchmarks = [
        make("wrong", f"{script} wrong"),
        make("right", f"{script} right", full="large", quick="small", env={"SETTING": "on"}),
        make("heavy", f"{script} heavy", gigabytes=9),
        make("files-cuda", f"{script} {{data}}", gpus=1),
        make("greedy-cuda", f"{script} greedy", gpus=2, cores=3),
        make("stuck", f"{script} endless"),
    ]
    return lambda *words: (runner.main([*words, "--out", str(out)], benchmarks), out.read_text())


def test_it_goes_on_past_a_failure_and_says_what_it_skipped(run):
    status, report = run("wrong", "right", "heavy", "*-cuda")
    assert status == 1
    for expected in (
        "- commit: abc1234",
        "| wrong | failed with status 1 |",
        "it has the wrong answer",
        "| right | passed |",
        "| table | right large on",
        "| heavy | skipped: needs 9 GB of memory |",
        "| files-cuda | skipped: needs `--data` |",
        "| greedy-cuda | skipped: needs 2 GPUs, 3 cores |",
    ):
        assert expected in report
    assert not any(word in report for word in ("stuck", "quick form", "disturbed"))


def test_the_report_owns_up_to_the_quick_form_and_to_jobs(run):
    status, report = run("right", "heavy", "--quick", "--jobs", "2")
    assert status == 0
    for expected in ("quick form", "disturbed", "| table | right small on", "| heavy | passed |"):
        assert expected in report


def test_it_chooses_by_device_and_passes_paths_on(run):
    status, report = run("--device", "cuda", "--data", str(FOLDER), os.curdir)
    assert (status, report.count("\n## ")) == (0, 1)
    assert f"| table | {FOLDER} {os.curdir} None" in report


def test_a_name_that_matches_nothing_is_an_error(run, capsys):
    with pytest.raises(SystemExit):
        run("right", "--device", "cuda")
    assert "right is none of files-cuda, greedy-cuda" in capsys.readouterr().err


def test_the_limit_ends_a_benchmark(run):
    status, report = run("stuck", "--limit", "0.1")
    assert status == 1
    assert "| stuck | failed: stopped at the limit of 0.1 s |" in report


def test_the_list_names_every_script(runner):
    scripts = {
        path.name for path in FOLDER.glob("*.py") if f"benchmarks/{path.name}" in path.read_text()
    }
    listed = {each.words(quick=False)[0] for each in runner.BENCHMARKS}
    assert listed == scripts - {"all.py", "chart.py"}
