"""Lets a program go on from the middle of a loop, on any number of workers.

What is live in a plan depends on how it was split and fused. So each loop is made to capture all
that is needed after it. A checkpoint is then the innermost running loop's state and each running
loop's captures, and the remaining work is a program with those as inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuflow_workers.contract.ir import Equation, Var

from ..ir.program import Loop, Program
from .builder import Builder, fresh
from .simplify import simplify

Path = tuple[int, ...]
Lookup = Callable[[Path, int], Any]
"""Returns a loop's saved value. Positions from 0 are its state, and negative ones its captures."""


def resumable(program: Program) -> Program:
    program = simplify(program)
    return _capturing(program, program.inputs, ())


def _capturing(program: Program, constants: Sequence[Var], path: Path) -> Program:
    """Makes each loop capture what is needed after it, except for `constants`.

    Those are inputs that the program's caller keeps anyway.
    """
    needed, equations = dict.fromkeys(program.outputs), []
    for position, equation in reversed(list(enumerate(program.equations))):
        for var in equation.results:
            needed.pop(var, None)
        if isinstance(op := equation.op, Loop):
            held = {*constants, *equation.args[op.carried :]}
            kept = [var for var in needed if var not in held]
            body = _capturing(op.body, op.body.inputs[op.carried :], (*path, position))
            body = replace(body, inputs=(*body.inputs, *map(fresh, kept)))
            loop = replace(op, body=body, path=(*path, position))
            equation = replace(equation, op=loop, args=(*equation.args, *kept))
        needed.update(dict.fromkeys(equation.args))
        equations.append(equation)
    return replace(program, equations=tuple(reversed(equations)))


def remainder(
    program: Program, inputs: Sequence[Any], path: Path, saved: Lookup
) -> tuple[Program, list[Any]]:
    """The rest of a resumable program from between two iterations of a loop, and its inputs."""
    builder, given = Builder(), dict(zip(program.inputs, inputs, strict=True))

    def restored(var: Var, value: Any) -> Var:
        given[new := replace(fresh(var), layout=None)] = value
        return new

    def finish(level: Program, known: dict[Var, Var], depth: int) -> list[Var]:
        equation, here = level.equations[path[depth]], path[: depth + 1]
        loop = equation.op
        assert isinstance(loop, Loop)
        outer = equation.args[loop.carried :]
        for position, var in enumerate(outer, -len(outer)):
            if var not in known:
                known[var] = restored(var, saved(here, position))
        captured = [known[var] for var in outer]
        if here == path:
            state = [restored(var, saved(here, at)) for at, var in enumerate(equation.results)]
        else:
            inside = dict(zip(loop.body.inputs[loop.carried :], captured, strict=True))
            state = finish(loop.body, inside, depth + 1)
        builder.keep(Equation(loop, (*state, *captured), _renamed(equation.results, known)))
        for later in level.equations[path[depth] + 1 :]:
            args = tuple(known[var] for var in later.args)
            builder.keep(Equation(later.op, args, _renamed(later.results, known)))
        return [known[var] for var in level.outputs]

    outputs = finish(program, {var: var for var in program.inputs}, 0)
    rest = sliced(builder.program(list(given), outputs), outputs, keeps_effects=True)
    return rest, [given[var] for var in rest.inputs]


def _renamed(results: Sequence[Var], known: dict[Var, Var]) -> tuple[Var, ...]:
    known.update({var: fresh(var) for var in results})
    return tuple(known[var] for var in results)


def sliced(program: Program, outputs: Sequence[Var], keeps_effects: bool = False) -> Program:
    """The part of a program that these outputs need."""
    needed, equations = set(outputs), []
    for equation in reversed(program.equations):
        if not needed.isdisjoint(equation.results) or (keeps_effects and equation.op.has_effect):
            needed.update(equation.args)
            equations.append(equation)
    inputs = tuple(var for var in program.inputs if var in needed)
    return Program(inputs, tuple(reversed(equations)), tuple(outputs))


def retyped(program: Program, inputs: Sequence[Var], refit: Callable[[Any], Any]) -> Program:
    """The program with inputs of other layouts, and each operation passed through `refit`."""
    known: Mapping[Var, Var] = dict(zip(program.inputs, inputs, strict=True))
    equations = []
    for equation in program.equations:
        op, args = equation.op, tuple(known.get(var, var) for var in equation.args)
        if isinstance(op, Loop):
            op = replace(op, body=retyped(op.body, op.body.inputs, refit))
        equations.append(replace(equation, op=refit(op), args=args))
    outputs = tuple(known.get(var, var) for var in program.outputs)
    return Program(tuple(inputs), tuple(equations), outputs)
