"""Imports run one way, down the layers, even those inside functions."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]

# From the top down, so the workers never import gpuflow. Names on one line are independent.
# A module lies in the layer with the longest name that it starts with.
LAYERS = {
    "gpuflow": """
        __main__
        cli
        __init__
        observe
        csgraph ranking edges gallery regions special
        linalg
        drivers row_wise
        sparse
        array
        trace io
        engine
        compiler dashboard
        ir
        kernels
        split lazy lines closures call_settings
    """,
    "gpuflow_workers": """
        service
        jobs
        runtime
        parts
        codegen
        sparse
        primitives
        transports parts.transfers
        parts.streams
        language
        devices
        codegen.ctext
        contract
        support
        contract.splits
        contract.errors __init__
        support.urls
    """,
}
LEVELS = {
    f"{package}.{name}": level
    for level, (package, line) in enumerate(
        (package, line) for package, text in LAYERS.items() for line in text.splitlines()
    )
    for name in line.split()
}
FILES = {
    ".".join(path.relative_to(folder.parent).with_suffix("").parts): path
    for folder in (ROOT / "gpuflow", ROOT / "workers" / "gpuflow_workers")
    for path in folder.rglob("*.py")
}


@cache
def parsed(module):
    return ast.parse(FILES[module].read_text()).body


def imported_by(module, for_types):
    tree = ast.Module(parsed(module), [])
    if not for_types:
        tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from filter(None, (file_of(alias.name) for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found = (file_of(f"{base}.{alias.name}") or file_of(base) for alias in node.names)
            yield from filter(None, found)


def file_of(module):
    return next((name for name in (module, f"{module}.__init__") if name in FILES), None)


def layer_of(module):
    return max((name for name in LEVELS if f"{module}.".startswith(f"{name}.")), key=len)


def test_the_layers_name_every_module():
    assert set(map(layer_of, FILES)) == set(LEVELS)


def test_imports_go_down():
    """A notebook's display is the exception: what it shows imports it when it is asked to."""
    upward = {
        (module, imported)
        for module in FILES
        for imported in imported_by(module, for_types=True)
        if layer_of(imported) != layer_of(module)
        and LEVELS[layer_of(imported)] <= LEVELS[layer_of(module)]
        and layer_of(imported) != "gpuflow.observe"
    }
    assert not upward


def test_the_client_knows_the_workers_by_their_contract():
    """Only an engine, and what hands out or reports on a device's parts, looks further in."""
    shared = "contract", "support", "language", "jobs", "__init__"
    looking_in = {
        layer_of(module)
        for module in FILES
        for imported in imported_by(module, for_types=True)
        if module.startswith("gpuflow.") and imported.startswith("gpuflow_workers.")
        if imported.split(".")[1] not in shared
    }
    assert looking_in == {f"gpuflow.{name}" for name in ("engine", "cli", "kernels", "__init__")}


def test_no_modules_import_each_other():
    graph = {module: set(imported_by(module, for_types=False)) - {module} for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)
