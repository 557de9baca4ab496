"""Runs many kernels in one compiled source, since compiling is what takes the time."""

import linecache
import math
from itertools import count

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.codegen.source import Source, c_type
from gpuflow_workers.devices.local import local_device
from gpuflow_workers.kernels.emit import array_value, define
from gpuflow_workers.kernels.faults import FAULT_WORDS
from gpuflow_workers.kernels.types import ArrayOf, scalar_type

on_devices = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
_cells = count()


def run_cell(text, namespace=None):
    """Executes text as IPython does, which keeps its source in `linecache` alone."""
    name = f"<ipython-input-{next(_cells)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = {"gf": gf, "np": np, "math": math} if namespace is None else namespace
    exec(compile(text, name, "exec"), namespace)
    return namespace


def type_of(value):
    return ArrayOf(value.dtype, value.ndim) if isinstance(value, np.ndarray) else scalar_type(value)


class Batch:
    """Calls of `kernel(i, *arguments)` for each i below a size, on copies of the arrays."""

    def __init__(self, kind, checked=True):
        self.device = local_device(kind)
        self.source = Source()
        self.checked = checked
        self.memory = bytearray()
        self.calls = []
        self.base = self.source.pointer(np.dtype("u1"), 0)

    def place(self, array):
        self.memory += bytes(-len(self.memory) % 16)
        offset = len(self.memory)
        self.memory += array.tobytes()
        return offset

    def argument(self, value):
        array = np.asarray(value, order="C")
        offset = self.place(array)
        data = f"(({c_type(array.dtype)} *)({self.base} + {offset}))"
        if not isinstance(value, np.ndarray):
            return f"*{data}", None
        strides = [str(stride // array.itemsize) for stride in array.strides]
        text = array_value(self.source, type_of(value), data, [*map(str, array.shape)], strides)
        return text, (offset, array)

    def add(self, kernel, size, *arguments):
        name = define(self.source, kernel.function, (*map(type_of, (0, *arguments)),), self.checked)
        texts, arrays = zip(*map(self.argument, arguments), strict=True)
        words = np.zeros(FAULT_WORDS, np.int64)
        fault = self.place(words)
        self.source.write(
            f"EACH_BLOCK {{ EACH_ROW(int, row, {size}) "
            f"{name}((int64 *)({self.base} + {fault}), row, {', '.join(texts)}); }}"
        )
        self.calls.append([(fault, words), *filter(None, arrays)])

    @property
    def code(self):
        return self.source.finish(1).code

    def run(self):
        """For each call, the fault words and then its arrays."""
        device = self.device
        with device.borrowed():
            memory = device.to_device(np.frombuffer(self.memory, np.uint8).copy())
            device.load([self.code])
            device.launch(self.source.finish(1), [0, 0, device.address(memory)], device.stream)
            raw = device.to_host(memory)
        return [
            [raw[at : at + a.nbytes].view(a.dtype).reshape(a.shape) for at, a in call]
            for call in self.calls
        ]


def in_python(kernel, size, *arguments):
    copies = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    with np.errstate(all="ignore"):
        for i in range(size):
            kernel(i, *copies)
    return [a for a in copies if isinstance(a, np.ndarray)]


def same_bits(actual, expected):
    """Element by element. One NaN is as good as another."""
    if actual.dtype.kind == "c":
        return same_bits(actual.real, expected.real) & same_bits(actual.imag, expected.imag)
    if actual.dtype.kind != "f":
        return actual == expected
    equal = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    return equal | (np.isnan(actual) & np.isnan(expected))


def assert_as_python(kind, calls, checked=True):
    batch = Batch(kind, checked)
    for call in calls:
        batch.add(*call)
    for call, (fault, *arrays) in zip(calls, batch.run(), strict=True):
        assert not fault.any(), call[0]
        for actual, expected in zip(arrays, in_python(*call), strict=True):
            wrong = ~same_bits(actual, expected)
            assert not wrong.any(), (call[0], np.argwhere(wrong), actual[wrong], expected[wrong])
    return batch
