"""An array's summary, from what this process knows of it."""

from math import prod

import numpy as np

from gpuflow_workers.contract.errors import WorkerLost

from ..engine.data import Chunked
from ..engine.engine import backend_of
from ..trace.values import Value, ancestry
from .html import render


def array_html(value: Value) -> str:
    data = value.data
    state, note = _state(value)
    split = value.layout.split if value.layout and state == "on the devices" else None
    return render(
        "array",
        value=value,
        nbytes=prod(value.shape) * value.dtype.itemsize,
        scalar=str(data[()]) if isinstance(data, np.ndarray) and not value.shape else None,
        state=state,
        split=split,
        note=note,
    )


def _state(value: Value) -> tuple[str, str]:
    if value.engine.closed:
        return "closed", "Its engine is closed."
    if value.trace:
        return "traced", f"It stands for each step's value in the loop at {value.trace.origin}."
    ancestors = ancestry([value], lambda _: True)
    try:
        backend_of(value.engine).require([ancestor.data for ancestor in ancestors])
    except WorkerLost as error:
        return "lost", str(error)
    if nodes := len({ancestor.node for ancestor in ancestors} - {None}):
        return "pending", f"{nodes:,} operation{'s' * (nodes > 1)} to run at a sync point"
    if isinstance(value.data, Chunked):
        return "in Dask's chunks", ""
    if isinstance(value.data, np.ndarray):
        return "on the host", ""
    is_replicated = value.layout and not value.layout.split and value.engine.workers > 1
    return "on the devices", "Each rank has all of it." if is_replicated else ""
