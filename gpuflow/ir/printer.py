"""Programs as text, in index notation: `v3: float64[] = add_i multiply(v1[i], v2[i])`."""

from collections.abc import Iterator, Mapping
from string import ascii_lowercase

from gpuflow_workers.contract.ir import Const, Equation, Map, Product, Put, Reduce, Shift, Take, Var
from gpuflow_workers.contract.ops.calls import Launch

from .outline import Entry, Kind
from .program import Loop, Program

_LABELS = ascii_lowercase[8:]


class Printer:
    """Names variables in order of appearance. By id, `aliases` has those that share a name."""

    def __init__(self, aliases: Mapping[int, int] | None = None) -> None:
        self._aliases = aliases or {}
        self._names: dict[int, str] = {}

    def name(self, var: Var) -> str:
        stem = "A" if var.partition else "v" if var.is_array else "f"
        return self._names.setdefault(
            self._aliases.get(var.id, var.id), f"{stem}{len(self._names)}"
        )

    def names(self, variables: tuple[Var, ...]) -> str:
        return ", ".join(map(self.name, variables))

    def typed(self, var: Var) -> str:
        """A star marks the axis that is split."""
        if var.dtype.kind == "O":
            return self.name(var)
        axes = [f"{n}{'*' if var.split and a == var.axis else ''}" for a, n in enumerate(var.shape)]
        return f"{self.name(var)}: {var.dtype}[{', '.join(axes)}]"

    def equation(self, equation: Equation) -> str:
        return f"{', '.join(map(self.typed, equation.results))} = {self._right(equation)}"

    def _right(self, equation: Equation) -> str:
        args = equation.args
        match equation.op:
            case Const(value):
                return str(value)
            case Map(function):
                return f"{function}({self._indexed(equation)})"
            case Reduce(combine, function, _, over):
                first = len(equation.result.shape)
                labels = _LABELS[first : first + len(over)]
                return f"{combine}_{labels} {function}({self._indexed(equation)})"
            case Take(axis) | Put(axis):
                return f"{type(equation.op).__name__.lower()}({self.names(args)}, axis={axis})"
            case Product(parts):
                pairs = zip(parts, args[1:], strict=True)
                return " + ".join(f"{self.name(args[0])}.{p} @ {self.name(x)}" for p, x in pairs)
            case Launch(_, function):
                return f"launch {function.name}({self.names(args)})"
            case Shift(by):
                return f"shift({self.names(args)}, by={by})"
        return f"{type(equation.op).__name__.lower()}({self.names(args)})"

    def _indexed(self, equation: Equation) -> str:
        operands = []
        for var, axes in zip(equation.args, equation.operand_axes(), strict=True):
            index = ", ".join("0" if label is None else _LABELS[label] for label in axes)
            operands.append(f"{self.name(var)}[{index}]" if axes else self.name(var))
        return ", ".join(operands)

    def entries(self, program: Program) -> Iterator[Entry]:
        for equation in program.equations:
            if isinstance(equation.op, Loop):
                body = outline(equation.op.body, ends="equation")
                yield Entry("loop", self.equation(equation), children=body)
            else:
                yield Entry("equation", self.equation(equation))


def outline(program: Program, ends: Kind = "sync") -> list[Entry]:
    printer = Printer()
    return [
        Entry(ends, f"in {', '.join(map(printer.typed, program.inputs))}"),
        *printer.entries(program),
        Entry(ends, f"out {printer.names(program.outputs)}"),
    ]
