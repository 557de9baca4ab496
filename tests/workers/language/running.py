"""Runs many kernels in one compiled source, since compiling is what takes the time."""

import inspect
import linecache
import math
import re
from itertools import count

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.codegen.ctext.source import Source, c_type
from gpuflow_workers.devices.compilers import CUDACompiler
from gpuflow_workers.devices.local import local_device
from gpuflow_workers.language.analysis import with_types
from gpuflow_workers.language.emit import array_value, define
from gpuflow_workers.language.faults import FAULT_WORDS, raise_fault
from gpuflow_workers.language.polls import write_watch
from gpuflow_workers.language.proofs import ArgumentFacts, prove
from gpuflow_workers.language.types import ROW, ArrayOf, scalar_type

on_devices = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
_cells = count()


def run_cell(text, namespace=None):
    """Executes text as IPython does, which keeps its source in `linecache` alone."""
    name = f"<ipython-input-{next(_cells)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = (
        {"__name__": "__main__", "gf": gf, "np": np, "math": math}
        if namespace is None
        else namespace
    )
    exec(compile(text, name, "exec"), namespace)
    return namespace


def kernel_of(parameters, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    return run_cell(f"@gf.kernel\ndef f({parameters}):\n{body}")["f"]


def edges(dtype):
    """Values at which arithmetic goes wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        return np.array([0, 1, -1j, 0.1 + 2.5j, -3 - 0.7j, 1e10 + 1j], dtype)
    if dtype.kind == "f":
        limit = np.finfo(dtype)
        far = [limit.max, limit.smallest_subnormal, np.inf, -np.inf, np.nan]
        return np.array([0, -0.0, 1, -1, 0.1, -0.5, 2.5, -7.5, 3, 2**24 + 2, *far], dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
    values = {
        low,
        low + 1,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        bits - 1,
        bits,
        high // 2 + 1,
        high - 1,
        high,
    }
    return np.array(sorted(value for value in values if value >= low), dtype)


def type_of(value):
    return ArrayOf(value.dtype, value.ndim) if isinstance(value, np.ndarray) else scalar_type(value)


def given(size, *arguments):
    numbered = list(enumerate(arguments, 1))
    integers = [(k, int(x)) for k, x in numbered if type(x) is int or isinstance(x, np.integer)]
    shapes = [((k,), x.shape) for k, x in numbered if isinstance(x, np.ndarray)]
    return ArgumentFacts(size, tuple(integers), tuple(shapes))


class Batch:
    """Calls of `kernel(i, *arguments)` for each i below a size, on copies of the arrays.

    Each call has its own fault, so one run shows which rows raise and what the others compute.
    """

    def __init__(self, kind):
        self.device = local_device(kind)
        self.source = Source()
        self.memory = bytearray()
        self.calls = []
        self.typed = []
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
        typed = with_types(kernel._ir, (ROW, *map(type_of, arguments)))
        proof = prove(typed, given(size, *arguments))
        name = define(self.source, typed, proof.checks, polls=proof.polls)
        texts, arrays = zip(*map(self.argument, arguments), strict=True)
        words = np.zeros((size, FAULT_WORDS), np.int64)
        fault = self.place(words)
        own = f"(int64 *)({self.base} + {fault}) + {FAULT_WORDS} * row"
        with self.source.scope("EACH_BLOCK"), self.source.scope(f"EACH_ROW(int, row, {size})"):
            if proof.polls:
                stop = f"(int64 *)({self.base} + {self.place(np.zeros(1, np.int64))})"
                texts += (write_watch(self.source, own, stop),)
            self.source.write(f"{name}({own}, row, {', '.join(texts)});")
        self.typed.append(typed)
        self.calls.append([(fault, words), *filter(None, arrays)])

    @property
    def code(self):
        return self.source.finish(1).code

    def errors(self, faults):
        """By the rows that have one."""
        found = {}
        for row in np.flatnonzero(faults[:, 0]).tolist():
            with pytest.raises(Exception, match=r"\n  .*:\d+: ") as caught:
                raise_fault(faults[row], self.typed)
            found[row] = caught.value
        return found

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
    """The arrays afterwards, and the errors by the rows that raised them."""
    copies = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    raised = {}
    with np.errstate(all="ignore"):
        for i in range(size):
            try:
                kernel(i, *copies)
            except (ArithmeticError, ValueError, IndexError, TypeError) as error:
                raised[i] = error
    return [a for a in copies if isinstance(a, np.ndarray)], raised


def same_bits(actual, expected):
    """Element by element. One NaN is as good as another."""
    if actual.dtype.kind == "c":
        return same_bits(actual.real, expected.real) & same_bits(actual.imag, expected.imag)
    if actual.dtype.kind != "f":
        return actual == expected
    equal = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    return equal | (np.isnan(actual) & np.isnan(expected))


def assert_as_python(kind, calls, may_raise=0.0, same=same_bits, limits=None):
    """Each row gives Python's bits, or Python's kind of error, as that share of them all may.

    `limits` matches the errors that a compiled kernel may raise where Python goes on.
    """
    batch, failures = Batch(kind), 0
    for call in calls:
        batch.add(*call)
    for call, (faults, *arrays) in zip(calls, batch.run(), strict=True):
        text, errors = inspect.getsource(call[0].__wrapped__), batch.errors(faults)
        oracle, raised = in_python(*call)
        failures += len(errors)
        beyond = [row for row, error in errors.items() if limits and re.search(limits, str(error))]
        for row in sorted({*errors, *raised} - {*beyond}):
            values = [a[row] for a in oracle if len(a) == call[1]]
            assert type(errors.get(row)) is type(raised.get(row)), (
                f"{text}at {row}, of {values}: {errors.get(row)!r} for {raised.get(row)!r}"
            )
        for actual, expected in zip(arrays, oracle, strict=True):
            wrong = ~same(actual, expected)
            wrong[beyond] = False
            assert not wrong.any(), (
                f"{text}at {np.argwhere(wrong)[:5].tolist()}: "
                f"{actual[wrong][:5]} {expected[wrong][:5]}"
            )
    assert failures <= may_raise * sum(size for _, size, *_ in calls)


def compile_as_cuda(code, folder):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    compiler = CUDACompiler("90")
    compiler.compile(compiler.render(code), folder / "cubin")
    assert (folder / "cubin").read_bytes()[:4] == b"\x7fELF"


def assert_compile_as_cuda(calls, folder):
    batch = Batch("cpu")
    for call in calls:
        batch.add(*call)
    compile_as_cuda(batch.code, folder)
