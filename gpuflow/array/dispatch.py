"""Which of NumPy's functions take a `gf.Array`, and what to write in place of the others."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ..lines import user_line

F = TypeVar("F", bound=Callable[..., Any])
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}

_ON_THE_HOST = "call it through gf.on_host, or on the result of gf.sync_out"
_IN_PLACE = "arrays are immutable, so write "
_NO_SHAPE = "its shape would depend on values. "
_ADVICE = {
    "nonzero flatnonzero argwhere extract compress trim_zeros": (
        f"{_NO_SHAPE}Choose with np.where, count with np.count_nonzero, or {_ON_THE_HOST}"
    ),
    "unique unique_all unique_counts unique_inverse unique_values": (
        f"{_NO_SHAPE}Use np.sort with np.diff, or np.bincount, or {_ON_THE_HOST}"
    ),
    "put place putmask put_along_axis copyto fill_diagonal itemset": (
        f"{_IN_PLACE}x = x.at[index].set(value)"
    ),
    "fill": f"{_IN_PLACE}x = np.full_like(x, value)",
    "sort": f"{_IN_PLACE}x = np.sort(x)",
    "resize": f"{_IN_PLACE}x = x.reshape(shape), or np.pad",
    "partition argpartition percentile quantile": "take it from np.sort or np.argsort",
    "histogram": "write np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)",
    "convolve correlate": "write it as a sum of slices of np.pad(x, ...), which is one kernel",
    "delete insert": "join slices with np.concatenate",
    "choose piecewise": "use np.where or np.select",
    "apply_along_axis": "use gf.launch, or write the function for all rows at once",
    "linalg.lstsq linalg.pinv": "use np.linalg.qr and np.linalg.solve, or gf.solve",
    "linalg.eigh linalg.eigvalsh": f"use gf.linalg.eigsh for a large matrix, or {_ON_THE_HOST}",
    "view byteswap": "convert the values with x.astype",
    "flat": "use x.ravel()",
    "device to_device get": "arrays lie on their engine; gf.sync_out brings them here",
    "tolist tobytes tofile dump dumps data strides flags ctypes base": "use x.compute() first",
}
_ADVICE_FOR = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    def register(ours: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, ours))
        return ours

    return register


def advice_for(name: str) -> str:
    return _ADVICE_FOR.get(name, _ON_THE_HOST)


def unsupported(name: str, library: str = "np") -> TypeError:
    return TypeError(
        f"{user_line()}: gpuflow does not run {library}.{name} on such arrays: {advice_for(name)}"
    )


def dispatched(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    module = getattr(function, "__module__", "ufunc")
    name = f"{module}.{function.__name__}".removeprefix("numpy.")
    if not (ours := FUNCTIONS.get(function)):
        raise unsupported(name)
    try:
        return ours(*args, **kwargs)
    except TypeError as error:
        # The call itself failed, so the arguments do not fit.
        if error.__traceback__ and not error.__traceback__.tb_next:
            parameters = ", ".join(inspect.signature(ours).parameters)
            cause = f"np.{name} of a gf.Array takes only ({parameters})"
            raise TypeError(f"{user_line()}: {cause}; for others, {_ON_THE_HOST}") from error
        raise
