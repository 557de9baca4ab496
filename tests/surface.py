"""All that a user can reach, found from the code and spelled as `public.txt` spells it."""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.special
from distributed.http.routing import RoutingApplication

import gpuflow as gf
import gpuflow_workers
from gpuflow import cli
from gpuflow.array.dispatch import FUNCTIONS
from gpuflow.dashboard.board import Board
from gpuflow.dashboard.tab import add_tab
from gpuflow.observe.drawing import Drawing
from gpuflow.sparse.linear_operator import NoTrace
from gpuflow_workers.contract.metrics import Metrics
from gpuflow_workers.contract.ops.special import SPECIAL
from gpuflow_workers.contract.ops.ufuncs import UFUNCS

MADE_BY_GPUFLOW = gf.Array, gf.Matrix, gf.linalg.Info
"""Their constructors are internal."""


def exported(module=gf, prefix="gf"):
    """By name, what a module and its public modules hold."""
    assert dir(module) == sorted(module.__all__)
    found = {}
    for name in module.__all__:
        found[f"{prefix}.{name}"] = value = getattr(module, name)
        if isinstance(value, ModuleType):
            found |= exported(found.pop(f"{prefix}.{name}"), f"{prefix}.{name}")
    return found


@gf.kernel
def _nothing(first):
    return False


def objects(folder):
    """One of each kind that a user can hold, since some attributes exist only on instances."""
    A, b, traced = gf.gallery.poisson2d(2), np.arange(4.0), {}

    def step(j):
        traced.update(traced_info=gf.linalg.cg(A, b)[1], columns=gf.zeros((4, 2))[:, :j])
        return j

    gf.loop(step, 1, steps=1)
    (folder / "edges.txt").write_text("0 1\n")
    with gf.region(b=b) as region:
        region.sync_in()
        description = region.describe("b")
    with pytest.raises(gf.NotConverged) as caught:
        gf.linalg.eigsh(gf.gallery.poisson2d(8), 1, ncv=5, maxiter=1)
    queue, engine = gf.OrderedQueue(_nothing, device="cpu"), gf.Engine(device="reference")
    with engine:
        stats = engine.stats()
    return traced | {
        "x": gf.zeros(4),
        "x.at[index]": gf.zeros(4).at[0],
        "A": A,
        "engine": engine,
        "stats": stats,
        "future": gf.sync_out(b, wait=False),
        "region": region,
        "description": description,
        "buffer": description.buffers[0],
        "drawing": Drawing("", None),
        "edges": gf.read_edges(folder / "edges.txt"),
        "frontier": gf.Frontier(b, b > 0),
        "block": gf.split.Block(),
        "cyclic": gf.split.Cyclic(),
        "gblock": gf.split.GBlock([4]),
        "like": gf.split.Like(A),
        "info": gf.solve(A, b, return_info=True)[1],
        "result": gf.linalg.lsqr(A, b),
        "operator": gf.linalg.Operator((4, 4), abs),
        "jacobi": gf.linalg.jacobi(A),
        "multigrid": gf.linalg.amg(A),
        "error": gf.NotConverged(""),
        "eigsh_error": caught.value,
        "kernel": _nothing,
        "member": _nothing.over(0),
        "merger": gf.KernelMerger(),
        "queue": queue,
        "queue.stats": queue.stats,
        "unit": gf.Unit({}, 0),
        "cache": gf.CSRCache(device="cpu"),
        "pool": gf.StreamPool(device="cpu"),
    }


def members(objects):
    """By name, each one's own: not those of a foreign base class, or of one that is there too."""
    found = {}
    for label, value in objects.items():
        bases = type(value).__mro__[1:]
        foreign = [base for base in bases if not base.__module__.startswith("gpuflow")]
        listed = [other for other in objects.values() if type(other) in bases]
        inherited = {name for base in foreign + listed for name in dir(base)}
        fields = getattr(type(value), "_fields", ())
        if fields:
            found[f"{', '.join(fields)} = {label}"] = None
        for name in set(dir(value)) - inherited - set(fields):
            if not (name.startswith("_") or _only_explains_its_absence(value, name)):
                is_method = inspect.isfunction(inspect.getattr_static(value, name))
                found[f"{label}.{name}"] = getattr(value, name) if is_method else None
    return found


def _only_explains_its_absence(value, name):
    return isinstance(inspect.getattr_static(value, name), NoTrace)


def spelled(name, value):
    """With its signature if it is for users to call. Annotations vary with Python's version."""
    is_plain_error = (
        isinstance(value, type) and issubclass(value, Exception) and "__init__" not in vars(value)
    )
    if not callable(value) or value in MADE_BY_GPUFLOW or is_plain_error:
        return name
    given = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in given])
    text = re.sub(r"<class '([\w.]+)'>", r"\1", str(bare)).replace("numpy.", "np.")
    return name + re.sub(r"<ufunc '(\w+)'>", r"np.\1", text).replace("'", '"')


def numpy_functions():
    ufuncs = {getattr(np, name, None) for name, _ in UFUNCS} | {np.matmul}
    for function in (*FUNCTIONS, *(each for each in ufuncs if isinstance(each, np.ufunc))):
        name, homes = function.__name__, {"np": np, "np.linalg": np.linalg, "np.ufunc": np.ufunc}
        yield next(
            f"{at}.{name}" for at, home in homes.items() if getattr(home, name, 0) is function
        )
    yield from (f"scipy.special.{name}" for name in SPECIAL if hasattr(scipy.special, name))


def commands():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        pytest.raises(SystemExit),
    ):
        parse.side_effect = SystemExit
        cli.main([])
    return _usages(parse.call_args.args[0])


def _usages(parser, command="gpuflow"):
    words, flags = [command], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _usages(inner, f"{command} {name}")
        elif not action.option_strings:
            words.append(action.dest.upper())
        elif action.dest != "help":
            flags.append(f"[{' '.join([*action.option_strings, *_value_of(action)])}]")
    yield " ".join(words + sorted(flags))


def _value_of(flag):
    """Its choices with the default first, or else its default, or else a placeholder."""
    if flag.choices:
        return ["{" + ",".join(sorted(flag.choices, key=lambda c: (c != flag.default, c))) + "}"]
    if flag.nargs == 0:
        return []
    return [str(flag.metavar or flag.dest.upper()) if flag.default is None else str(flag.default)]


def routes():
    application = RoutingApplication()
    server = SimpleNamespace(ssl_options=None)
    with mock.patch.object(application, "add_handlers") as add:
        add_tab(SimpleNamespace(http_application=application, http_server=server), Board())
    for call in add.call_args_list:
        for path, handler, *_ in call.args[1]:
            queries = re.findall(r'argument\("(\w+)"', inspect.getsource(handler))
            query = "?" * bool(queries) + "&".join(f"{name}={name.upper()}" for name in queries)
            for verb in handler.SUPPORTED_METHODS:
                if verb.lower() in vars(handler):
                    yield f"{verb} {path}{query}"


def settings():
    """Strings that look like a key of ours, and do not name a module."""
    root = Path(gf.__file__).parent
    modules = {path.stem for path in root.iterdir()}
    for folder in (root, Path(gpuflow_workers.__file__).parent):
        for path in folder.rglob("*.py"):
            for key in re.findall(r'"(gpuflow\.[a-z.-]+)"', path.read_text()):
                if key.split(".")[1] not in modules:
                    yield key


def counters():
    return (field.name for field in dataclasses.fields(Metrics))
