"""The kernels of the operations that are not fused. `rules.Launcher` is its interface."""

from ..contract.analyses import Analysis
from ..contract.ir import Equation, Var
from ..sparse.spgemm.multiply import kernels_of
from .context import EmitContext
from .ctext.source import LibraryCall, Routine
from .ctext.stand_ins import LateArray
from .factorizations import factorization
from .frontiers import FrontierKernels
from .matmul import matmul
from .scans import ScanKernels
from .scatter import ScatterKernels
from .slabs import fold_rows, overwrite
from .triangles import in_turn
from .user_kernels import emit_launch


class StandaloneLauncher:
    def __init__(self, context: EmitContext) -> None:
        self._context = context

    def user_kernel(self, equation: Equation) -> list[Routine]:
        return [emit_launch(equation, self._context)]

    def scatter(self, equation: Equation, combine: str) -> list[Routine]:
        return ScatterKernels(equation, combine, self._context).routines

    def sparse_product(self, via: Analysis, equation: Equation) -> list[Routine]:
        context, (a, b, *halo) = self._context, equation.args
        values = (
            LateArray(v.dtype, context.buffer(v)) for v in (a, b, *(halo or [b]), equation.result)
        )
        factors, result = context.parts(via)["rows"].with_values(*values)
        kernels = kernels_of(context.device)
        return kernels.value_kernels(context.device, factors, result, context.scratch)

    def matmul(self, equation: Equation) -> list[Routine | LibraryCall]:
        return matmul(equation, self._context)

    def fold_rows(self, equation: Equation) -> list[Routine]:
        return fold_rows(equation, self._context)

    def overwrite(self, equation: Equation, axis: int) -> list[Routine]:
        return overwrite(equation, axis, self._context)

    def scan(self, equation: Equation, combine: str, axis: int) -> list[Routine]:
        return ScanKernels(equation, combine, axis, self._context).routines

    def factorize(self, equation: Equation) -> list[Routine]:
        return [factorization(equation, self._context)]

    def in_turn(self, equation: Equation) -> list[Routine]:
        return in_turn(equation, self._context)

    def relax(self, equation: Equation) -> list[Routine]:
        return FrontierKernels(equation, self._context).routines()

    def refill(self, via: Analysis, values: Var) -> list[Routine]:
        data = LateArray(values.dtype, self._context.buffer(values))
        parts = self._context.parts(via).values()
        return [routine for part in parts for routine in part.refill_kernels(data)]
