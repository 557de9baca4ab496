"""Gives scikit-learn NumPy's answers when it calls a NumPy function on an array of ours.

scikit-learn converts most input with `np.asarray`, but not all. Its caller has asked for work on
the host, so these sync points are no surprise, though they are refused elsewhere.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

_NEED_NO_VALUES = np.shape, np.ndim, np.size, np.iscomplexobj


def needs_numpy(function: Callable[..., Any], caller: FrameType) -> bool:
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return package == "sklearn" and function not in _NEED_NO_VALUES


def call(function: Callable[..., Any], args: Any, kwargs: Any, ours: type) -> Any:
    if function is np.may_share_memory:  # it compares its input with what a sync point gave
        return False

    def on_host(given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(on_host, given))
        return np.asarray(given) if isinstance(given, ours) else given

    return function(*on_host(args), **{name: on_host(given) for name, given in kwargs.items()})
