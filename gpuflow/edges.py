"""A graph from an edge list, which the workers read."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from gpuflow_workers.contract.errors import Error, WorkerLost

from .engine.data import Stored
from .engine.engine import Engine, backend_of, current_engine
from .sparse.constructors import new_matrix
from .sparse.matrix import Matrix

if TYPE_CHECKING:
    from .io.edge_parts import EdgeParts


class Edges:
    """A graph's adjacency `matrix`, and the ids of its `nodes`, as `gf.read_edges` gives them."""

    def __init__(self, matrix: Matrix, engine: Engine, parts: "EdgeParts") -> None:
        self.matrix = matrix
        """`matrix[i, j]` is the edge from `nodes[i]` to `nodes[j]`."""
        self.weighted = parts.weighted
        """Whether the entries are weights from the files. Otherwise each is 1."""
        self.unused_columns = parts.unused
        """The columns that were not read, as `weight` would name them."""
        self._engine = engine
        self._lazy_nodes = parts.nodes

    def __repr__(self) -> str:
        return f"<gpuflow.Edges with {self.matrix.shape[0]:,} .nodes and their .matrix>"

    @cached_property
    def nodes(self) -> np.ndarray:
        """The ids that occur, sorted. They come from the workers when first asked for."""
        try:
            return backend_of(self._engine).compute(self._lazy_nodes)[0]
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise WorkerLost(
                "an edge list's ids were lost with a worker, and its files have changed or gone"
            ) from error


def read_edges(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    source: int | str | None = None,
    target: int | str | None = None,
    weight: int | str | None = None,
    directed: bool = True,
    separator: str | None = None,
    skip_rows: int | None = None,
) -> Edges:
    """Reads an edge list in text, Parquet or a matrix's format: a file, glob, folder or list.

    Columns go by name or by position; the default is the first two. Repeated edges count once,
    or have their weights summed. In text, the `separator` and any titles are found from the
    contents unless given; `skip_rows` counts the lines above the table. A header that declares
    the graph undirected or bipartite is obeyed.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "links.csv")
    ...     _ = path.write_text("from,to\\nann,bob\\nbob,ann\\ncy,ann\\n")
    ...     edges = gf.read_edges(path)
    ...     scores = gf.pagerank(edges.matrix).compute()
    ...     print(edges.nodes[scores.argmax()])
    ann
    """
    # These import pandas, Arrow and Dask's arrays.
    from .io.edge_parts import read_edge_parts
    from .sparse.dask_sources import store_triples

    engine = current_engine()
    backend = backend_of(engine)
    read = partial(
        read_edge_parts,
        path,
        source=source,
        target=target,
        weight=weight,
        directed=directed,
        separator=separator,
        skip_rows=skip_rows,
        scheduler=backend if backend.client else backend.scheduler,
    )

    def store(parts: "EdgeParts | None" = None) -> Stored:
        parts = parts or read()
        return store_triples(parts.chunks, (parts.count, parts.count), dtype=np.float64)

    parts = read()
    return Edges(new_matrix(store, parts=parts), engine, parts)
