"""Dask's collection protocol, by which `dask.compute`, `persist` and `delayed` take an array.

The sync point comes when Dask asks for the graph, in the caller's thread. It cannot come later: a
task that started a gang would hold a worker's thread while the gang waited for one, and
`__dask_optimize__` runs on a cluster's scheduler.
"""

import math
import operator
import sys
import uuid
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import groupby
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.arrays import LARGE_BYTES

from ..engine.engine import backend_of
from ..trace.evaluate import evaluate
from ..trace.values import Value

_tokens: WeakKeyDictionary[Value, str] = WeakKeyDictionary()
_fetched: WeakKeyDictionary[Value, Any] = WeakKeyDictionary()
"""Values that came with another of the same call, until Dask asks for them."""


class _Call(NamedTuple):
    """What Dask is doing. The protocol does not say, so it is read from Dask's frames.

    Frames that are not recognised leave each array to go to the host alone.
    """

    name: str = ""
    collections: tuple[Any, ...] = ()
    scheduler: Any = None

    @classmethod
    def of(cls, frame: FrameType | None) -> "_Call":
        call = cls()
        while frame and frame.f_globals.get("__name__", "").startswith("dask."):
            name, caller = frame.f_code.co_name, frame.f_back
            if name == "collections_to_expr" and caller:
                given, own = frame.f_locals.get("collections", ()), caller.f_locals
                scheduler = getattr(own.get("schedule"), "__self__", own.get("self"))
                call = cls(caller.f_code.co_name, tuple(given), scheduler)
            elif name == "unpack_collections":  # of `delayed`, which takes a list item by item
                call = cls("delayed", tuple(_collections_in(frame.f_locals.get("expr"))))
            frame = caller
        return call

    @property
    def values(self) -> list[Value]:
        return [x._value for x in self.collections if isinstance(x, DaskCollection)]

    def optimizer(self, array: "DaskCollection") -> Any:
        """That of the array's neighbour.

        Dask groups a call's collections by optimizer, and some releases return the results in the
        order of those groups. So an array must not part a group, or form one that is parted.
        """
        theirs = {
            id(x): None if hasattr(type(x), "expr") else x.__dask_optimize__
            for x in self.collections
            if not isinstance(x, DaskCollection)
        }
        chosen, last = dict(theirs), next(iter(theirs.values()), None)
        in_order = [last := chosen.setdefault(id(x), last) for x in self.collections]
        if len(list(groupby(in_order))) > len(set(in_order)) and _dask_misorders():
            raise InputError(
                f"this release of Dask would mix up the collections given to {self.name}; put its "
                "own of each kind, such as its arrays, next to each other, and give each array once"
            )
        return chosen.get(id(array))

    def route(self, value: Value) -> str:
        """Where Dask gets the value. A large one would else go through the scheduler and back."""
        if self.name == "persist":
            return "devices"
        is_large = value.shape and math.prod(value.shape) * value.dtype.itemsize >= LARGE_BYTES
        client = backend_of(value.engine).client
        is_there = self.name == "compute" and client and self.scheduler is client
        return "workers" if is_large and is_there else "host"


def _collections_in(given: Any) -> list[Any]:
    """In the order in which `dask.delayed` meets them, with repeats."""
    from dask import is_dask_collection

    if is_dask_collection(given):
        return [given]
    if isinstance(given, dict):
        given = [*given, *given.values()]
    elif is_dataclass(given):
        given = [getattr(given, field.name, None) for field in fields(given)]
    is_nested = isinstance(given, list | tuple | set)
    return [each for part in given for each in _collections_in(part)] if is_nested else []


@cache
def _dask_misorders() -> bool:
    import dask.array

    mixed = dask.delayed(0), dask.array.ones(()), dask.delayed(2)
    return dask.compute(*mixed, scheduler="sync") != (0, 1, 2)


class DaskCollection:
    __slots__ = ()

    @property
    @abstractmethod
    def _value(self) -> Value: ...

    @abstractmethod
    def to_dask(self) -> Any: ...

    @property
    def __dask_scheduler__(self) -> Callable[..., Any]:
        from dask.threaded import get  # that of Dask's arrays, frames and delayed values

        return get

    @property
    def __dask_optimize__(self) -> Any:
        return _Call.of(sys._getframe(1)).optimizer(self)

    def __dask_tokenize__(self) -> str:
        return _tokens.setdefault(self._value, uuid.uuid4().hex)

    def __dask_keys__(self) -> list[str]:
        return [self._dask_key(_Call.of(sys._getframe(1)))]

    def _dask_key(self, call: _Call) -> str:
        return f"gpuflow-{call.route(self._value)}-{self.__dask_tokenize__()}"

    def __dask_graph__(self) -> dict[Any, Any]:
        if sys._getframe(1).f_code.co_name == "is_dask_collection":
            return {}
        from dask.core import flatten
        from dask.task_spec import DataNode

        call, value = _Call.of(sys._getframe(1)), self._value
        key, route = self._dask_key(call), call.route(value)
        if route == "host" and value in _fetched:
            return {key: DataNode(key, _fetched.pop(value))}
        together = list(dict.fromkeys([value, *call.values]))
        if {call.route(each) for each in together} == {"host"}:
            hosts = [host[()] for host in evaluate(together, fetch=True)]
            _fetched.update(zip(together[1:], hosts[1:], strict=True))
            return {key: DataNode(key, hosts[0])}
        evaluate(together, fetch=False)
        if route == "workers":
            chunks = self.to_dask()
            return {**chunks.dask, key: (np.concatenate, list(flatten(chunks.__dask_keys__())))}
        return {key: DataNode(key, evaluate([value], True)[0][()] if route == "host" else None)}

    def __dask_postcompute__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return operator.itemgetter(0), ()

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return lambda graph, rename=None: self, ()
