"""A graph from an edge list, which the workers read."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow_workers.contract.errors import Error, InputError, WorkerLost

from .array.array import Array, as_value
from .array.hosts import is_lazy
from .array.sync import persist, sync_in
from .engine.backend import Backend
from .engine.data import Stored
from .engine.engine import Engine, backend_of, current_engine
from .sparse.constructors import new_matrix
from .sparse.matrix import Matrix, as_sparse

if TYPE_CHECKING:
    from .io.edge_parts import EdgeParts


class Edges:
    """A graph's adjacency `matrix`, and the ids of its `nodes`, as `gf.read_edges` gives them."""

    def __init__(self, matrix: Matrix, engine: Engine, parts: "EdgeParts") -> None:
        self.matrix = matrix
        """`matrix[i, j]` is the edge from `nodes[i]` to `nodes[j]`."""
        self.weighted = parts.weighted
        """Whether the entries are weights from the source. Otherwise each is 1."""
        self.unused_columns = parts.unused
        """The columns that were not read, as `weight` would name them."""
        self._engine = engine
        self._ids, self._dtype = parts.ids, parts.dtype

    def __repr__(self) -> str:
        return f"<gpuflow.Edges with {self.matrix.shape[0]:,} .nodes and their .matrix>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise InputError("this is a graph with its ids; give its .matrix, or its .nodes")

    @cached_property
    def nodes(self) -> np.ndarray:
        """The ids that occur, sorted. They come from the workers when first asked for."""
        try:
            nodes = backend_of(self._engine).compute(self._ids.joined())[0]
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise WorkerLost(
                "an edge list's ids were lost with a worker, and its source has changed or gone"
            ) from error
        is_text = nodes.dtype == object
        return nodes if is_text else nodes.astype(getattr(self._dtype, "numpy_dtype", self._dtype))

    def rows(self, ids: Any) -> Any:
        """The matrix's row for one id, or an array of the rows for many ids.

        The workers look them up, and an absent id raises `gf.InputError`. If `ids` is a Dask series
        or array, the rows stay on the workers, as a `gf.Array`.
        """
        import dask.array as da

        from .io.node_tables import rows_of

        backend = backend_of(self._engine)
        is_one = isinstance(ids, str | bytes) or not hasattr(ids, "__iter__")
        if is_one or not hasattr(ids, "ndim"):
            ids = [ids] if is_one else np.asarray(ids) if hasattr(ids, "__array__") else list(ids)
        elif ids.ndim != 1:
            raise InputError(f"edges.rows takes an id or a vector of them, not {ids.ndim} axes")
        blocks = list(ids.to_delayed()) if is_lazy(ids) else [ids]
        rows = da.concatenate(rows_of(blocks, self._ids, self._dtype, _scheduler(backend)))
        if is_lazy(ids):
            return sync_in(rows)
        return int(backend.compute(rows)[0][0]) if is_one else backend.compute(rows)[0]

    def to_frame(self, **arrays: Any) -> Any:
        """A Dask frame with the column `id`, and one for each vector over the nodes.

        Its index is the row. An `(n, k)` array `u` gives the columns `u_0`, `u_1` and so on. The
        arrays are computed now, and go from worker to worker.
        """
        from .array.dask_arrays import to_dask
        from .io.node_tables import frame_of

        backend_of(self._engine)
        nodes, own = self.matrix.shape[0], dict[str, Any]()
        for name, given in arrays.items():
            x = given if isinstance(given, Array) else _column(name, given)
            if x.shape[:1] != (nodes,) or x.ndim > 2:
                cure = f"; give {name}.T" * (x.shape[1:] == (nodes,))
                raise InputError(
                    f"{name} has shape {x.shape}, but a column has one value for each of the "
                    f"{nodes:,} nodes{cure}"
                )
            new = {name: x} if x.ndim == 1 else {f"{name}_{k}": x[:, k] for k in range(x.shape[1])}
            for taken in new.keys() & {"id", *own}:
                raise InputError(f"there is a column {taken} already; give {name} another name")
            own |= new
        persist(*(x for x in own.values() if isinstance(x, Array)))
        lazy = {
            name: to_dask(as_value(x), twice=True) if isinstance(x, Array) else x
            for name, x in own.items()
        }
        return frame_of(self._ids, self._dtype, lazy)


def _column(name: str, given: Any) -> Any:
    """A Dask array, or one of pandas's, which may hold any type and missing values."""
    import pandas as pd

    from .array.dask_arrays import dask_arrays

    if is_lazy(given):
        return dask_arrays(given)[0]
    is_labelled = isinstance(given, pd.Series | pd.DataFrame)
    if is_labelled and not given.index.equals(pd.RangeIndex(len(given))):
        raise InputError(f"{name} is not indexed by the rows in order; merge it with the frame")
    return pd.Series(given, copy=True).array if np.ndim(given) == 1 else np.asarray(given)


def _scheduler(backend: Backend) -> Any:
    return backend if backend.client else backend.scheduler


def read_edges(
    path: Any,
    *,
    source: int | str | None = None,
    target: int | str | None = None,
    weight: int | str | None = None,
    directed: bool = True,
    separator: str | None = None,
    skip_rows: int | None = None,
    repeats: str = "sum",
) -> Edges:
    """Reads an edge list from a pandas or Dask frame, or from a file, glob, folder or list of them.

    Files are text, Parquet, DIMACS or in a matrix's format. Ids are integers or strings. Strings
    in a text file lose their surrounding spaces, and are put in Unicode's composed form (NFC).

    - `source` and `target` are a column's name, or its position from 0. The default is the first
      two columns. Columns with the usual names, such as `source,target`, `from,to` or `src,dst`,
      are taken instead if one of them is among the first two, as in `id,source,target`.
    - `weight` is a column of finite weights, none negative. The weights of repeated edges are
      summed; for lengths, `repeats="min"` keeps the least instead. Without `weight`, each distinct
      edge has weight 1, except in DIMACS.
    - `directed=False` adds the reverse of every edge but a self-loop. If both directions are
      listed, they count as repeats. A header that declares the graph undirected or bipartite is
      obeyed.
    - `separator` and `skip_rows`, the number of lines above the table, describe a text file. By
      default, they are found from its contents.

    The first of these rules that applies decides what the first row of a text file is:

    - It is a header if a column is chosen by name, or if it has the usual names for both ends.
    - It is an edge if one of its two ids is a number.
    - It is a header if it has a word above a column of numbers.
    - It is an edge if one of its ids occurs again, or if `source` or `target` is a position.
    - Otherwise, an error asks for names or positions.

    Text that may mean two things raises `gf.InputError`:

    - The default columns look wrong, as under the header `u,v,from,to`, `id,u,v` or `,u,v`. They
      also look wrong if the first column counts up before two columns of words, or if one column of
      ids would hold fractions and the other integers.
    - Numeric ids mix the spellings `30` and `30.0`, or `3000` and `3,000`.
    - A column of ids holds `NaN`, `NA`, `null` or the like, and no other word.
    - The first row counts the nodes and edges below it, as `3 3` does above a triangle.
    - A comment such as `#a b` has an edge's shape, and names one of the ids.

    Among several files, the chosen columns' names may differ in letter case, and columns that are
    chosen by name may be in any order. A file may hold a header and no edges, but one of zero bytes
    is refused. A name that exists, such as `br[1]`, is never a glob. Hive's folders, even `_day=1`,
    add columns, but not to text with no header, whose columns must be chosen by position.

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
    from .io.edge_frames import chosen_columns, is_frame
    from .io.edge_parts import read_edge_parts, read_frame_parts, roles
    from .sparse.dask_sources import store_triples

    if repeats not in ("sum", "min"):
        raise InputError(f'repeats must be "sum" or "min", not {repeats!r}')
    engine = current_engine()
    scheduler = _scheduler(backend_of(engine))
    if not is_frame(path):
        options: Any = {"source": source, "target": target, "weight": weight, "directed": directed}
        options |= {"separator": separator, "skip_rows": skip_rows, "scheduler": scheduler}
        read = partial(read_edge_parts, path, **options)
    elif separator is None and skip_rows is None:
        frame, unused = chosen_columns(path, roles(source, target, weight))
        read = partial(read_frame_parts, frame, unused, directed, scheduler)
    else:
        raise InputError("separator and skip_rows are for text files, and this is a frame")

    def store(parts: "EdgeParts | None" = None) -> Stored:
        parts = parts or read()
        return store_triples(
            parts.chunks, (parts.ids.total,) * 2, None, np.float64, repeats == "min"
        )

    parts = read()
    matrix = new_matrix(store, parts=parts)
    if (pattern := as_sparse(matrix).pattern.data).relabel == "auto":
        pattern.relabel = "none"  # a graph has too few products to repay the search for an order
    return Edges(matrix, engine, parts)
