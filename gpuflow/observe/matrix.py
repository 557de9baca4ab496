"""A matrix's summary. It prepares and recovers nothing, so looking changes no later result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpuflow_workers.contract.errors import WorkerLost
from gpuflow_workers.contract.ir import Shape
from gpuflow_workers.contract.splits import Dealt, Split
from gpuflow_workers.jobs.sparsity import Counts, TermKeys, summarise

from ..array.array import as_value
from ..engine.backend import Backend
from ..engine.data import Entries, PatternData, Prepared, Resident
from ..engine.engine import Engine, backend_of
from ..engine.summary_timeout import Unavailable, between_jobs
from ..engine.titles import job
from ..sparse.terms import Term
from ..sparse.valued import Sparse
from ..trace.values import Value
from .html import render
from .sparsity import Picture, grid_for

if TYPE_CHECKING:
    from ..sparse.matrix import Matrix

_ENTRIES_A_SECOND = 2e6
"""A cautious rate for the time limit. A worker counts entries several times as fast."""
_MOST_SECONDS = 12
_Stored = tuple[PatternData, Value]
"""A pattern and its values."""


@dataclass
class ShownTerm:
    """A stored matrix among the terms, with how it is split over the ranks."""

    data: PatternData
    values: Value
    splits: tuple[Split, Split]
    is_settled: bool
    prepared: Prepared | None = None
    counted: Sequence[int] | None = None
    formats: Sequence[list[tuple[str, str]]] | None = None
    """For each rank, the name and the description of each part of a format."""

    @property
    def entries(self) -> Sequence[int] | None:
        if self.prepared:
            return self.prepared.partition.entries.sizes
        stored = self.data.stored
        return stored.entries.sizes if self.splits[0] == stored.rows else self.counted

    @property
    def keys(self) -> TermKeys:
        placement, held = self.prepared.token.key if self.prepared else "", self.values.data
        values = held.key if isinstance(held, Resident | Entries) else ""
        return TermKeys(self.data.stored.key, self.splits[0], placement, values)


def matrix_html(matrix: "Matrix") -> str:
    terms = matrix._terms
    engine = (terms[0].sparse.pattern.value if terms[0].sparse else as_value(terms[0].left)).engine
    stored = list(dict.fromkeys(_stored(term.sparse) for term in terms if term.sparse))
    parts: list[ShownTerm] = []
    pictures, note = [], ""
    try:
        backend = _backend_with(engine, [data for data, _ in stored])
        parts = [_part(backend, *own) for own in stored]
        if all(matrix.shape):
            pictures = _pictures(backend, matrix.shape, parts, not all(t.sparse for t in terms))
    except Unavailable as why:
        note = f"No picture: {why}."
    return render(
        "matrix",
        matrix=matrix,
        terms=len(terms),
        entries=sum(term.entries if term.sparse else matrix.shape[0] for term in terms),
        formula=_formula(terms, stored),
        parts=parts if engine.device != "reference" else [],
        pictures=pictures,
        note=note,
    )


def _stored(sparse: Sparse) -> _Stored:
    return sparse.pattern.data, as_value(sparse.values)


def _backend_with(engine: Engine, stored: list[PatternData]) -> Backend:
    if engine.closed:
        raise Unavailable("its engine is closed")
    backend = backend_of(engine)
    try:
        backend.require(stored)
    except WorkerLost as error:
        raise Unavailable(str(error)) from error
    if any(data.stored.token.holders != backend.holders for data in stored):
        raise Unavailable("the workers have changed, and its next use brings it to them")
    return backend


def _part(backend: Backend, data: PatternData, values: Value) -> ShownTerm:
    if prepared := data.prepared_for(backend.holders):
        return ShownTerm(data, values, prepared.partition[:2], True, prepared)
    if data.splits:
        rows, columns = map(backend.fitted, data.splits)
        return ShownTerm(data, values, (rows, columns), True)
    columns = Split.even(data.stored.shape[1], backend.ranks)
    return ShownTerm(data, values, (data.stored.rows, columns), False)


def _pictures(
    backend: Backend, shape: Shape, parts: list[ShownTerm], has_diagonal: bool
) -> list[Picture]:
    """Has the workers count the entries for the pictures.

    The first term's splits give the lines between ranks, which are straight only in those splits'
    order.
    """
    whole = Split(shape[:1]), Split(shape[1:])
    splits = parts[0].splits if parts else (Split.even(shape[0], backend.ranks), whole[1])
    terms = [part.keys for part in parts]
    gang = partial(backend.ask, summarise, grid_for(shape), splits, terms, has_diagonal)
    work = sum(max(part.data.stored.entries.sizes) for part in parts) + has_diagonal * shape[0]
    with job("matrix"):  # or the job would be named after a line of IPython's
        answers = between_jobs(backend, gang, min(work / _ENTRIES_A_SECOND, _MOST_SECONDS))
    by_rank, formats = zip(*answers, strict=True)
    for part, *own in zip(parts, *formats, strict=True):
        part.formats = own
    if by_rank[0] is None:
        raise Unavailable("the workers have freed its rows, which are large")
    counts = Counts(*(np.sum(own, axis=0) for own in zip(*by_rank, strict=True)))
    for part, counted in zip(parts, counts.by_rank.tolist(), strict=True):
        part.counted = counted
    if not parts or backend.ranks == 1:
        return [Picture(counts.by_id, whole, "")]
    if not parts[0].is_settled:
        return [Picture(counts.by_id, splits, "Dashed: as stored, until its first product", False)]
    if not (order := splits[0].order or splits[1].order):
        return [Picture(counts.by_id, splits, "Shaded: each rank's own columns")]
    how = (
        f"cyclic by {order.width}" if isinstance(order, Dealt) else f"relabelled by {order.method}"
    )
    return [
        Picture(counts.by_id, whole, "In your order"),
        Picture(counts.by_position, splits, f"On the ranks: {how}"),
    ]


def _formula(terms: Sequence[Term], stored: list[_Stored]) -> str:
    """The terms as a formula, or nothing for a plain stored matrix."""

    def factors(term: Term) -> str:
        name = f"S{stored.index(_stored(term.sparse)) + 1}" if term.sparse else ""
        left, right = ("" if x is None else "diags" for x in (term.left, term.right))
        scale = "" if term.scale is None else "scalar * "
        return scale + " @ ".join(filter(None, [left, name, right]))

    return "" if len(terms) == 1 and terms[0].is_plain else " + ".join(map(factors, terms))
