"""Operations that no fused kernel holds: users' own kernels, and the steps that the host drives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...language.ir import Function
from ...language.types import ArrayOf, Scalar
from ...language.units import Recipe
from ..ir import Op


@dataclass(frozen=True)
class Oracle:
    """A kernel's Python function, for the interpreter. Workers get the IR, and not this."""

    function: Any = field(default=None, compare=False)

    def __reduce__(self) -> Any:
        return Oracle, ()


@dataclass(frozen=True)
class RowWise(Op):
    """Each rank makes its own rows of every result."""

    by_rows: tuple[bool, ...]
    """For each argument, whether a rank needs only its own rows of it, or all of it."""


@dataclass(frozen=True)
class Launch(RowWise):
    """Calls a kernel on each row's id and the arguments. Copies of the last become the results."""

    function: Function
    types: tuple[Scalar | ArrayOf, ...]
    oracle: Oracle


@dataclass(frozen=True)
class Call(Op):
    """The host takes part. If `guarded`, the last argument is the checks' status."""

    guarded: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Host(Call):
    """Rank 0 calls its first argument on the rest, and sends every rank the results."""


@dataclass(frozen=True)
class MapBlocks(Call, RowWise):
    """Each rank calls its first argument on the rest."""


@dataclass(frozen=True)
class Consume(Call, RowWise):
    """Runs units to their ends. The arguments are the seed, the ids, the fields and those shared.

    The results are the fields that the step writes. The step sees the types that the user gave,
    which may be narrower than the arguments'.
    """

    recipe: Recipe
    fields: tuple[tuple[str, ArrayOf], ...]
    written: tuple[str, ...]
    shared: tuple[Scalar | ArrayOf, ...]
    oracle: Oracle

    def operands(self, values: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
        """As the step sees them: the fields, copied if it writes them, and what is shared."""
        pairs = zip(self.fields, values, strict=False)
        fields = {name: x.astype(t.dtype, copy=name in self.written) for (name, t), x in pairs}
        return fields, list(map(as_seen, values[len(fields) :], self.shared))


@dataclass(frozen=True)
class Feed(Call):
    """The next item from the client, through the port that is its argument."""


@dataclass(frozen=True)
class Tap(Call):
    """Sends arrays through the port that is its first argument. Its result holds nothing.

    If `conditional`, the second argument says whether to.
    """

    conditional: bool


def as_seen(value: Any, type_: Scalar | ArrayOf) -> Any:
    """An engine's array or scalar, as what a kernel's Python function would be given."""
    value = value.astype(type_.dtype, copy=False)
    return value if isinstance(type_, ArrayOf) else value.item() if type_.weak else value[()]
