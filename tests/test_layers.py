"""Imports run one way, down the layers, even those inside functions."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the top down, so the workers never import gpuflow. Names on one line are independent.
LAYERS = {
    "gpuflow": """
        __main__
        cli
        __init__
        ranking edges gallery regions bars
        linalg
        graph
        io
        engine
        compiler dashboard display
        ir
        kernels
        split lazy lines closures
    """,
    "gpuflow_workers": """
        service
        jobs
        runtime
        execution
        storage
        queue
        cache merger
        codegen transports
        formats
        blocks
        transfers gang routes costs
        streams activity plan
        calls
        kernels
        devices
        ctext
        ir
        splits dtypes settings seeds
        errors lru metrics waiting __init__
        urls
    """,
}
LEVELS = {
    (package, name): level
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


def imported_by(module, for_types):
    tree = ast.parse(FILES[module].read_text())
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
    return tuple(module.split(".")[:2])


def test_the_layers_name_every_module():
    assert set(map(layer_of, FILES)) == set(LEVELS)


@pytest.mark.parametrize("package", LAYERS)
def test_imports_go_down(package):
    upward = {
        (module, imported)
        for module in FILES
        if layer_of(module)[0] == package
        for imported in imported_by(module, for_types=True)
        if layer_of(imported) != layer_of(module)
        and LEVELS[layer_of(imported)] <= LEVELS[layer_of(module)]
    }
    assert not upward


def test_no_modules_import_each_other():
    graph = {module: set(imported_by(module, for_types=False)) - {module} for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)
