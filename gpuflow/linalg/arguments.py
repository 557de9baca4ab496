"""What every solver does first and last: take the user's arguments in, and hand the answer back."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.arrays import is_cupy

from ..array.array import Array, as_value
from ..array.hosts import is_lazy
from ..array.loops import MOST_STEPS
from ..array.sync import check, persist, sync_in
from ..engine.engine import current_backend
from ..engine.titles import algorithm
from ..sparse.matrix import Matrix
from ..trace.evaluate import evaluate
from ..trace.tracing import current_trace
from .info import TracedInfo, info_of, outcome
from .operators import Operator

SWEEPS = 10
"""Times the rows, it is the default `maxiter`."""
Advice = Mapping[str, str]
"""An algorithm's own, for the reasons that it has any for."""


def finite(given: Any, name: str) -> Any:
    """The array in an inexact dtype. A NaN in it fails the solve before it starts."""
    array = sync_in(given)
    if array.dtype.kind not in "fc":
        return array.astype(np.float64)
    return check(np.isfinite(array), array, InputError(f"{name} has a NaN or an infinity"))


def vector(given: Any, name: str, columns: bool = False) -> Any:
    """As in SciPy, one column is a vector. Several are allowed if `columns` is set."""
    array = finite(given, name)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1 and not (columns and array.ndim == 2):
        raise InputError(f"{name} must be a vector, but has shape {array.shape}")
    return array


def unit_scale(array: Any) -> Any:
    """For each column, a power of two near its largest value.

    Dividing by it changes no digit, and keeps the squares of tiny and huge values in range.
    """
    largest = abs(array).max(axis=0) if len(array) else abs(array).sum(axis=0)
    return np.where(largest > 0, np.exp2(np.floor(np.log2(largest) - 1)), 1)


def require_at_least_zero(**settings: Any) -> None:
    for name, value in settings.items():
        number = isinstance(value, (float, Real)) or getattr(value, "shape", None) == ()
        if not isinstance(value, Array) and not (number and value >= 0):
            raise InputError(f"{name} must be 0 or more, not {value!r}")


def setting(value: Any, dtype: Any) -> Any:
    """Converted on the host, so that 0 and 0.0 make the same plan."""
    return sync_in(value if isinstance(value, Array) else float(value)).astype(dtype)


def whole(value: Any, name: str, least: int = 0) -> int:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return min(int(value), MOST_STEPS)


def step_limit(maxiter: Any, name: str = "maxiter") -> Any:
    return maxiter if isinstance(maxiter, Array) else whole(maxiter, name)


def require_callable(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r}")


def require_watchers(callback: Any, residuals: Any) -> None:
    require_callable(callback)
    if not isinstance(residuals, list | None):
        raise InputError(f"residuals must be a list to append to, not {residuals!r}")


def refuse(argument: str, remedy: str) -> InputError:
    """For an argument of SciPy's that we do not support."""
    return InputError(f"gpuflow does not support {argument}: {remedy}")


def delivered(
    name: str, results: list[Any], facts: list[Any], like: Any
) -> tuple[list[Any], list[Any]]:
    """Runs a solver, as one gang. Its results come in the kind of `like`, and its facts as NumPy.

    Inside a loop both stay traced. Let go of all other arrays first, or the sync keeps them.
    """
    if current_trace():
        return results, facts
    with algorithm(name):
        return _computed(results, facts, like)


def _computed(results: list[Any], facts: list[Any], like: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(like, Array | Matrix | Operator) or is_lazy(like):
        persist(*results, *facts)
        results = [x.to_dask() for x in results] if is_lazy(like) else results
        return results, _fetched(facts)
    backend = current_backend()
    if is_cupy(like) and backend.device == "cuda" and not backend.client:
        persist(*results, *facts)
        return [backend.copy_on_device(as_value(x).data) for x in results], _fetched(facts)
    hosts = _fetched([*results, *facts])
    results, facts = hosts[: len(results)], hosts[len(results) :]
    if is_cupy(like):
        import cupy

        results = list(map(cupy.asarray, results))
    return results, facts


def _fetched(arrays: list[Any]) -> list[Any]:
    return [host[()] for host in evaluate(list(map(as_value, arrays)), fetch=True)]


def with_info(
    name: str, x: Array, *ending: Any, like: Any, advice: Advice | None = None
) -> tuple[Any, Any]:
    """`ending` is what `Info` takes."""
    (result,), facts = delivered(name, [x], list(ending), like)
    return result, concluded(facts, advice)


def concluded(ending: Sequence[Any], advice: Advice | None = None) -> Any:
    """An `Info`, made the outcome of the job that has just run. In a loop it is traced."""
    if current_trace():
        return TracedInfo(*ending)
    info = info_of(*ending)
    if advice:
        for each in (info, *info.columns):
            each.advice = advice.get(each.reason, each.advice)
    current_backend().conclude(outcome(info), info.converged)
    return info
