"""`public.txt` lists exactly what is public, and all of that has a docstring whose example runs.

What it lists is a promise to users, so think twice before changing or removing a line of it.
"""

import doctest
import inspect
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.cli import main
from tests import surface
from tests.conftest import on, on_partitions

DOCS = Path(__file__).parents[1] / "docs"
EXPORTED = surface.exported()


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    with gf.Engine(device="reference"):
        return surface.objects(tmp_path_factory.mktemp("api"))


def test_the_public_names_are_those_listed(objects):
    listed = set(Path(__file__).with_name("public.txt").read_text().splitlines())
    public = {
        *(surface.spelled(*each) for each in (EXPORTED | surface.members(objects)).items()),
        *surface.numpy_functions(),
        *surface.commands(),
        *surface.routes(),
        *surface.settings(),
        *surface.counters(),
    }
    differences = [f"not listed: {each}" for each in public - listed]
    differences += [f"not in the code: {each}" for each in listed - public]
    assert not differences, "\n".join(sorted(differences))


def test_the_reference_has_every_public_name(objects):
    shown = set(re.findall(r"^\.\. auto\w+:: ([\w.]+)", (DOCS / "api.md").read_text(), re.M))
    for name in EXPORTED.keys() - {"gf.__version__"}:
        name = name.replace("gf", "gpuflow", 1)
        assert {name, name.rpartition(".")[0]} & shown, name
    for label in {name.rpartition(".")[0] for name in surface.members(objects)} & objects.keys():
        kind = type(objects[label])
        assert kind in EXPORTED.values() or f"{kind.__module__}.{kind.__name__}" in shown, label


def test_the_members_of_every_class_are_listed(objects):
    classes = {value for value in EXPORTED.values() if isinstance(value, type)}
    for unseen in classes - set(map(type, objects.values())):
        assert issubclass(unseen, gf.Error) and all(name[0] == "_" for name in vars(unseen))


@pytest.mark.parametrize(
    ("label", "one_sided", "two_sided"),
    [
        (
            "x",
            "neg pos abs invert lt le gt ge eq ne len getitem array bool int float complex",
            "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift",
        ),
        ("A", "neg truediv", "add sub mul matmul"),
        ("operator", "call matmul", ""),
        ("region", "enter exit getitem", ""),
        ("engine", "enter exit", ""),
        ("merger", "len", ""),
        ("pool", "len getitem iter", ""),
    ],
)
def test_operators_stay(objects, label, one_sided, two_sided):
    names = [*one_sided.split(), *(side + name for name in two_sided.split() for side in ("", "r"))]
    assert {f"__{name}__" for name in names} <= set(vars(type(objects[label])))


@pytest.mark.parametrize(
    ("command", "own"),
    [
        ("solve gallery:poisson2d:3", "rhs method precond attempts"),
        ("eigs gallery:poisson2d:3 -k 1", "which values"),
        ("pagerank gallery:rmat:3", "top weighted unused_columns"),
    ],
)
def test_the_keys_of_json_reports_stay(capsys, command, own):
    assert main([*command.split(), "--json", "--device", "reference"]) == 0
    report, ending = json.loads(capsys.readouterr().out), "converged reason iterations residual"
    assert set(report) == set(f"{ending} advice seconds device workers {own}".split())
    for attempt in report.get("attempts", []):
        assert set(attempt) == set(f"{ending} method precond".split())


@on("cpu")
def test_the_keys_of_a_jobs_record_are_those_of_the_manual(engine):
    gf.linalg.cg(gf.gallery.poisson2d(3), np.ones(9))
    job = engine.stats().jobs[0]
    table = re.search(r"^\| Key \|.*?\n\n", (DOCS / "watching.md").read_text(), re.M | re.S)[0]
    listed = re.findall("`(.*?)`", "".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert sorted(job) == sorted(listed)
    (of_a_worker,) = re.findall(r"^\| `workers` \|(.*)", table, re.M)
    assert sorted(job["workers"]["local"]) == sorted(re.findall(r"`(\w+)`", of_a_worker))


def test_every_method_has_a_docstring(objects):
    methods = {name: value for name, value in surface.members(objects).items() if value}
    assert [name for name, method in methods.items() if not method.__doc__] == []


@on_partitions("reference")
def test_every_function_and_class_has_an_example_that_runs(engine):
    report, runner = [], doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for name, value in EXPORTED.items():
        if not callable(value) or (value is gf.visualize and not shutil.which("dot")):
            continue
        text = inspect.cleandoc(value.__doc__ or "")
        test = doctest.DocTestParser().get_doctest(text, {"gf": gf, "np": np}, name, None, None)
        shown = "" if value in surface.MADE_BY_GPUFLOW else name
        if not any(shown in example.source for example in test.examples):
            report.append(f"{name} has no example\n")
        runner.run(test, out=report.append)
    assert runner.tries and not report, "".join(report)


@on("reference")
def test_calling_the_array_class_names_the_remedy(engine):
    with pytest.raises(TypeError, match=r"gf\.sync_in"):
        gf.Array(np.ones(3))
