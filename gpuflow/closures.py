"""Keeps a user's function as it was when it was handed over, since the graph calls it later.

Python looks a function's outer variables up when it is called. By the time of a sync point, a
`for` loop has moved its counter on, and may have refilled its arrays.
"""

import builtins
import dis
import gc
import inspect
import sys
import sysconfig
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from itertools import islice
from numbers import Number
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from gpuflow_workers.support.arrays import is_cupy

_PLAIN = Number, np.generic, str, bytes, type(None)
_HANDLES = {*sys.stdlib_module_names, "gpuflow", "gpuflow_workers", "dask", "distributed", "cupy"}
"""An object of these packages, such as a lock, a file or a stream, is shared and never copied."""
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_MODULE_DETAILS = {"__builtins__", "__name__", "__package__"}
_SEQUENCES: tuple[Any, ...] = [], (), np.empty(0)
_WRAPPERS: tuple[type, ...] = zip, map, enumerate, islice, *(type(iter(x)) for x in _SEQUENCES)
_MISSING = object()

_array_copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Copies by the original's id, so that many nodes over one unchanged array share one copy."""


class Closure:
    """A function, and a copy of it whose outer variables keep the values that they have now.

    With `copy_objects`, so do the arrays, containers and objects that those variables refer to.
    That suits a pure function. A tap's function has to share them, since it works by changing them.
    """

    def __init__(self, function: Callable[..., Any], copy_objects: bool) -> None:
        copier = _Copier(copy_objects)
        self.function = self._original = function
        """The version to call, which `begin` chooses."""
        self._copy = copier.of_callable(function)
        self._tests, self._undefined = copier.tests, copier.undefined
        self.numbers = copier.numbers
        """The outer variables' numbers, by which two traces of a step can be compared."""

    def begin(self, is_future: bool) -> None:
        """Chooses the original if nothing has changed, so that its side effects are kept.

        A future always gets the copy, since the program goes on and may change anything.
        """
        is_intact = not is_future and all(test() for test in self._tests)
        self.function = self._original if is_intact else self._copy
        for name, module, own in self._undefined:
            if name in module:
                own[name] = module[name]


def copied(items: Any) -> Any:
    """Copies an array, or a list of arrays or of tuples of them."""
    return _Copier(copy_objects=True).of(items)


def inputs_of(iterator: Any) -> dict[str, Any]:
    """Fingerprints what `zip(X, y)` or a generator expression will read, to detect a change.

    An iterator cannot be copied. A generator function is left alone, since it may wait for input.
    """
    found: dict[str, Any] = {}
    for name, value in _reached(iterator, "an array"):
        if isinstance(value, np.ndarray) and not _needs_no_copy(value) and value.dtype.kind != "O":
            found[name] = zlib.crc32(np.ascontiguousarray(value).data, found.get(name, 0))
        elif isinstance(value, _PLAIN):
            found[name] = repr(value)
        elif name != "an array":
            found[name] = id(value)
    return found


def _reached(thing: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, GeneratorType):
        if thing.gi_frame and (code := thing.gi_code).co_name == "<genexpr>":
            local, module = thing.gi_frame.f_locals, thing.gi_frame.f_globals
            yield from ((n, module[n]) for n in _names(code, "LOAD_GLOBAL") & module.keys())
            yield from ((n, local[n]) for n in code.co_freevars if n in local)
            yield from _reached(local.get(".0"), name)
    elif isinstance(thing, _WRAPPERS):
        for inner in gc.get_referents(thing):
            # zip keeps its iterators in a tuple, and its latest item in another.
            is_own = type(inner) is tuple and isinstance(thing, zip | map | enumerate)
            for each in [x for x in inner if isinstance(x, Iterator)] if is_own else [inner]:
                yield from _reached(each, name)
    elif isinstance(thing, list | tuple):
        yield from ((name, item) for item in thing if isinstance(item, np.ndarray))
    elif isinstance(thing, np.ndarray):
        yield name, thing


def _is_same(now: Any, then: Any) -> bool:
    """Whether a variable still has its value."""
    return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and now == then)


class _Copier:
    """A deep copier.

    `copy.deepcopy` would not copy functions, and fails on whatever holds a lock.
    """

    def __init__(self, copy_objects: bool) -> None:
        self._copies_objects = copy_objects
        self._done: dict[int, tuple[Any, Any]] = {}
        """Each original and its copy, by id. Holding the original keeps its id from reuse."""
        self.tests: list[Callable[[], bool]] = []
        """Each test says whether one original still equals its copy."""
        self.numbers: list[Any] = []
        self.undefined: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        """Each global that is not yet defined, with the module's globals and the copy's."""

    def of_callable(self, thing: Any) -> Any:
        """Copies a callable.

        An object's `__call__` is taken explicitly, since Python would look it up on the class and
        miss the copy's.
        """
        is_object = _is_the_users(getattr(type(thing), "__call__", None))  # noqa: B004
        return self.of(thing.__call__ if is_object else thing)

    def of(self, thing: Any) -> Any:
        if isinstance(thing, _PLAIN):
            return thing
        if id(thing) not in self._done:
            self._note(thing, self._new(thing))
        return self._done[id(thing)][1]

    def _note(self, thing: Any, new: Any) -> Any:
        """Records a copy. A container is recorded before it is filled, since it may hold itself."""
        self._done[id(thing)] = thing, new
        return new

    def _new(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is FunctionType:
            return self._function(thing)
        if kind is MethodType:
            return MethodType(self.of(thing.__func__), self.of(thing.__self__))
        if kind in (BuiltinMethodType, MethodWrapperType):  # such as `array.dot`
            owner = self.of(thing.__self__)
            return thing if owner is thing.__self__ else getattr(owner, thing.__name__)
        if kind is partial:
            keywords = {name: self.of(value) for name, value in thing.keywords.items()}
            new = partial(self.of_callable(thing.func), *map(self.of, thing.args), **keywords)
            vars(new).update(vars(thing))
            return new
        if isinstance(thing, tuple):
            items = list(map(self.of, thing))
            return thing if all(map(is_, items, thing)) else tuple.__new__(kind, items)
        return self._object(thing) if self._copies_objects else thing

    def _function(self, old: FunctionType) -> Any:
        code, module = old.__code__, old.__globals__
        is_users = _is_the_users(old)
        if not (is_users or old.__closure__):
            return old
        # Variables that the function assigns stay shared, since that is how it reports.
        assigned = _names(code, "STORE_DEREF")
        pairs = list(zip(code.co_freevars, old.__closure__ or (), strict=True))
        cells = [
            cell if name in assigned or _is_empty(cell) else CellType() for name, cell in pairs
        ]
        own = {name: module[name] for name in _MODULE_DETAILS & module.keys()}
        new = FunctionType(code, own if is_users else module, old.__name__, None, tuple(cells))
        reported = _names(code, "STORE_GLOBAL") if is_users else frozenset()
        result = self._note(old, _sharing(new, module, reported) if reported else new)
        for (_, cell), new_cell in zip(pairs, cells, strict=True):
            if new_cell is not cell:
                new_cell.cell_contents = self._variable(partial(_contents, cell), code)
        for name in sorted(_names(code, "LOAD_GLOBAL") - reported) if is_users else ():
            if name in module:
                own[name] = self._variable(partial(module.get, name, _MISSING), code)
            elif not hasattr(builtins, name):
                self.undefined.append((name, module, own))
        new.__defaults__ = self.of(old.__defaults__)
        new.__kwdefaults__ = self.of(old.__kwdefaults__)
        vars(new).update(vars(old))
        return result

    def _variable(self, read: Callable[[], Any], reader: CodeType | None = None) -> Any:
        value = read()
        self.tests.append(lambda: _is_same(read(), value))
        if isinstance(value, Number):
            self.numbers.append(value)
        if isinstance(value, ModuleType) and reader and _is_the_users(value):  # as in `config.dt`
            names = _names(reader, "LOAD_ATTR", "LOAD_METHOD") & vars(value).keys()
            read_ = {name: partial(getattr, value, name, _MISSING) for name in sorted(names)}
            return SimpleNamespace(**{name: self._variable(get) for name, get in read_.items()})
        return self.of(value)

    def _object(self, old: Any) -> Any:
        if isinstance(old, np.ndarray) or (is_cupy(old) and hasattr(old, "flags")):
            return self._array(old)
        if isinstance(old, list):
            new = self._note(old, copy(old))
            self._watch(lambda: old)
            new[:] = map(self.of, old)
        elif isinstance(old, dict):
            new = self._note(old, copy(old))
            self._watch(lambda: [*old, *old.values()])
            new.update({key: self.of(value) for key, value in old.items()})
        elif isinstance(old, set):
            new = copy(old)
            self.tests.append(lambda: old == new)
        else:
            return self._instance(old)
        return new

    def _instance(self, old: Any) -> Any:
        kind = type(old)
        is_handle = kind.__module__.partition(".")[0] in _HANDLES and kind is not SimpleNamespace
        # A copy of an object with `__del__` would release what the original still needs.
        if is_handle or isinstance(old, type | ModuleType) or hasattr(kind, "__del__"):
            return old
        try:
            attributes, new = vars(old), self._note(old, copy(old))
        except TypeError:  # an object written in C has no attributes to copy
            return old
        if new is old or vars(new) is attributes:
            return old
        for name in dir(kind):  # its methods read outer variables too
            method = inspect.getattr_static(kind, name)
            if type(method) is FunctionType and _is_the_users(method) and name[:2] != "__":
                vars(new)[name] = MethodType(self.of(method), new)
        self._watch(lambda: [*attributes, *attributes.values()])
        vars(new).update({name: self.of(value) for name, value in attributes.items()})
        return new

    def _watch(self, read: Callable[[], list[Any]]) -> None:
        then = list(read())
        self.tests.append(lambda: len(now := read()) == len(then) and all(map(_is_same, now, then)))

    def _array(self, old: Any) -> Any:
        if _needs_no_copy(old):
            return old
        new = _array_copies.get(id(old))
        if new is None or not _have_equal_bits(old, new):
            new = _array_copies[id(old)] = old.copy("K")
        self.tests.append(partial(_have_equal_bits, old, new))
        return new


def _needs_no_copy(array: Any) -> bool:
    """Whether an array is a mapped file, which is too large to copy, or cannot change.

    A read-only view can still change through its base.
    """
    base = array.base if isinstance(array.base, np.ndarray) else array
    return isinstance(array, np.memmap) or not getattr(base.flags, "writeable", True)


def _have_equal_bits(a: Any, b: Any) -> bool:
    if (type(a), a.shape, a.dtype) != (type(b), b.shape, b.dtype):
        return False
    if a.dtype.hasobject:
        return all(map(_is_same, a.flat, b.flat))
    word = f"u{np.gcd(a.dtype.itemsize, 8)}"
    if isinstance(a, np.ndarray):
        a, b = np.asarray(a), np.asarray(b)
    return bool((a.ravel().view(word) == b.ravel().view(word)).all())


def _sharing(function: FunctionType, module: dict[str, Any], names: frozenset[str]) -> Any:
    """Wraps a copied function so that its `global` names stay shared with its module."""
    own = function.__globals__

    def call(*args: Any, **keywords: Any) -> Any:
        own.update({name: module[name] for name in names & module.keys()})
        try:
            return function(*args, **keywords)
        finally:
            module.update({name: own[name] for name in names & own.keys()})

    call.__name__ = function.__name__
    return call


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _is_empty(cell: CellType) -> bool:
    return _contents(cell) is _MISSING


def _is_the_users(thing: Any) -> bool:
    """Whether a function or a module is part of the user's program, and not of a library."""
    if type(thing) is FunctionType:
        name, file = thing.__globals__.get("__name__") or "", thing.__code__.co_filename
    elif isinstance(thing, ModuleType) and (file := vars(thing).get("__file__") or ""):
        name = thing.__name__
    else:
        return False
    return name.partition(".")[0] not in _HANDLES and not file.startswith(_LIBRARY_FOLDERS)


@lru_cache(1024)
def _names(code: CodeType, *operations: str) -> frozenset[str]:
    """The names that the code, or a function inside it, uses in these bytecode instructions."""
    return frozenset(each.argval for each in _instructions(code) if each.opname in operations)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
