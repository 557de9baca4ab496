"""Programs as text, in index notation: `v3: float64[] = add_i multiply(v1[i], v2[i])`."""

from collections.abc import Iterator, Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase

from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.sizes import Sizes

from .outline import Entry, Kind
from .program import Loop, Program

_LABELS = ascii_lowercase[8:] + ascii_uppercase


class Printer:
    """Names variables in order of appearance.

    `aliases` maps ids to the id whose name they share.
    """

    def __init__(
        self,
        aliases: Mapping[int, int] | None = None,
        inputs: Sequence[Var] = (),
        sizes: Sizes | None = None,
    ) -> None:
        self._aliases, self._inputs, self._sizes = aliases or {}, inputs, sizes
        self._names: dict[int, str] = {}

    def name(self, var: Var) -> str:
        stem = "A" if var.is_pattern else "v" if var.is_array else "f"
        return self._names.setdefault(
            self._aliases.get(var.id, var.id), f"{stem}{len(self._names)}"
        )

    def names(self, variables: Sequence[Var]) -> str:
        return ", ".join(map(self.name, variables))

    def input(self, position: int) -> str:
        return self.name(self._inputs[position]) if self._inputs else f"input{position}"

    def label(self, label: int) -> str:
        return _LABELS[label]

    def extent(self, number: int) -> int:
        return self._sizes.extent(number) if self._sizes else number

    def typed(self, var: Var) -> str:
        """A variable's name and type. A star marks the axis that is split."""
        if var.dtype.kind == "O":
            return self.name(var)
        shape = self._sizes.var(var).shape if self._sizes else var.shape
        axes = [f"{n}{'*' if var.split and a == var.axis else ''}" for a, n in enumerate(shape)]
        return f"{self.name(var)}: {'pattern' if var.is_pattern else var.dtype}[{', '.join(axes)}]"

    def equation(self, equation: Equation) -> str:
        results = ", ".join(map(self.typed, equation.results))
        return f"{results} = {equation.op.text(self, equation)}"

    def indexed(self, equation: Equation) -> str:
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
