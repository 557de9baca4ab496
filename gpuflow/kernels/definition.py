"""Finds a function's source, and the present values of the names that it does not assign."""

import ast
import builtins
import inspect
from dataclasses import dataclass
from types import FunctionType

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.language.ir import Line

MISSING = object()


@dataclass(frozen=True)
class Definition:
    """A kernel's source. It is read once, since the file may change, or be absent on a worker."""

    tree: ast.FunctionDef
    lines: dict[int, Line]
    """The source lines, by their numbers in the tree."""
    local_names: frozenset[str]


def read_definition(function: object) -> Definition:
    if not isinstance(function, FunctionType):
        raise InputError(f"a kernel is made from a function, not from {type(function).__name__}")
    code = function.__code__
    try:
        texts, first = inspect.getsourcelines(code)
    except OSError:
        raise InputError(
            f"cannot find the source of {code.co_name}: define kernels in a file or a notebook, "
            "not at the plain prompt or in a string"
        ) from None
    # Wrap indented source in a block, since dedenting fails on text at the margin.
    opening = ["if True:\n"] if texts[0][0].isspace() else []
    lines = {
        len(opening) + 1 + k: Line(code.co_filename, first + k, text.strip())
        for k, text in enumerate(texts)
    }
    start = lines[len(opening) + 1]
    if code.co_name == "<lambda>":
        raise start.error("a kernel is made with def, not lambda")
    try:
        tree = ast.parse("".join(opening + texts)).body[0]
    except (SyntaxError, IndexError):
        tree = ast.Pass()
    tree = tree.body[0] if isinstance(tree, ast.If) else tree
    if isinstance(tree, ast.AsyncFunctionDef):
        raise start.error("a kernel cannot be async")
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
        raise start.error(f"the source of {code.co_name} has changed since it was loaded")
    return Definition(tree, lines, frozenset(code.co_varnames + code.co_cellvars))


def look_up(function: FunctionType, dotted: tuple[str, ...]) -> object:
    """What a name such as `math.pi` would give the function now, or `MISSING`."""
    name, *attributes = dotted
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        if name in cells:
            value = cells[name].cell_contents
        else:
            value = function.__globals__.get(name, getattr(builtins, name, MISSING))
    except ValueError:
        return MISSING
    for attribute in attributes:
        value = getattr(value, attribute, MISSING)
    return value
