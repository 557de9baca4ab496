"""Random kernels give the bits that Python gives."""

import os
import random
import re
from functools import cache
from itertools import count, islice

import numpy as np

import gpuflow as gf
from gpuflow_workers.language.analysis import analyse
from gpuflow_workers.language.types import scalar_type
from tests.workers.language.running import (
    assert_as_python,
    assert_compile_as_cuda,
    edges,
    on_devices,
    run_cell,
    type_of,
)

KERNELS = 4 * int(os.environ.get("GPUFLOW_TEST_SEEDS", 4))
ROWS = 24
REAL = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
REAL += ["float32", "float64"]
BINARY = ["+", "-", "*", "+", "-", "*", "/", "//", "%", "&", "|", "^", "<", "<=", "==", "!="]


class RandomKernel:
    """With an even seed, a name keeps its type and ints stay small, so most rows run to the end."""

    def __init__(self, seed):
        self.mixes_types = seed % 2
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(seed)
        self.arrays = {f"a{k}": self.array(self.random.choice(REAL)) for k in range(3)}
        self.samples = {"np": np, "i": 1, "j": 1, "k": 1, "W": (2, -1, 5), "helper": lambda *_: 1}
        self.samples |= {name: np.ones_like(array) for name, array in self.arrays.items()}
        self.leaves = ["i", "j", "k", "W[i % 3]", "a0[i]", "a1[-1 - i]", "a2[(i + j) % len(a2)]"]
        self.variables = []
        self.lines = ["j = k = 1"]
        for number, source in enumerate(["i", "i - 9", "i / 4", "a0[i]", "a1[i]", "a2[i]"]):
            self.lines.append(f"v{number} = {source}")
            self.samples[f"v{number}"] = type(self.sample(source))(1)
            self.variables.append(f"v{number}")
        self.leaves += self.variables * 2
        self.block(0, in_loop=False, length=6)

    def array(self, dtype):
        usual = (self.numpy.normal(size=ROWS) * 9).astype("f8" if "float" in dtype else "i8")
        rare = self.numpy.choice(edges(dtype), ROWS)
        return np.where(self.numpy.random(ROWS) < 0.2, rare, usual.astype(dtype))

    def sample(self, text):
        with np.errstate(all="ignore"):
            return eval(text, self.samples)

    def type(self, text):
        try:
            return scalar_type(self.sample(text))
        except (TypeError, ArithmeticError, ValueError):
            return None

    def expression(self, depth=2):
        choose = self.random.choice
        if depth == 0:
            return choose([*self.leaves, "1", "3", "4", "7", "0.1", "True"])
        while True:
            a, b, c = (self.expression(self.random.randrange(depth)) for _ in range(3))
            forms = [f"({a} {choose(BINARY)} {b})"] * 8
            forms += [f"({choose(['-', '~', 'not '])}{a})", f"abs({a})", f"np.float32({a})"]
            forms += [f"({a} {choose(['<<', '>>'])} {choose(['1', '5', '(i & 3)'])})"]
            forms += [f"bool({a} < {b} <= {c})", f"helper(i, a0, {a})"]
            if self.mixes_types or self.type(a) == self.type(b):
                forms += [f"{choose(['min', 'max'])}({a}, {b})", f"({a} if {c} else {b})"] * 2
                forms += [f"({a} {choose(['and', 'or'])} {b})"]
            if self.type(text := choose(forms)):
                return text

    def value_for(self, name):
        if self.mixes_types:
            return self.expression()
        wanted = self.type(name)
        while True:
            text = self.expression()
            found = self.type(text)
            if wanted.dtype.kind == "f" or (found.dtype.kind != "f" and not wanted.weak):
                return text if found == wanted else f"{wanted}({text})"
            if found.dtype.kind != "f":
                return f"int({text} % 101) - 30"

    def block(self, depth, in_loop, length=2):
        for _ in range(length):
            self.statement(depth, in_loop)

    def statement(self, depth, in_loop):
        def write(text):
            self.lines.append("    " * depth + text)

        choose = self.random.choice
        x, y = self.random.sample(self.variables, 2)
        form = choose(["set", "swap", "jump", *["if", "for", "while"] * (depth < 2), "set"])
        if form == "set":
            write(f"{x} = {self.value_for(x)}")
        elif form == "swap":
            values = (y, x) if self.type(x) == self.type(y) else map(self.value_for, (x, y))
            write(f"{x}, {y} = {', '.join(values)}")
        elif form == "jump":
            write(f"if {self.expression()} > {self.expression(1)}:")
            write(f"    {choose(['break', 'continue']) if in_loop else 'k += 1'}")
        elif form == "if":
            write(f"if {self.expression()} < {self.expression(1)} or not {self.expression(1)}:")
            self.block(depth + 1, in_loop)
            write("else:")
            self.block(depth + 1, in_loop, length=1)
        elif form == "for":
            ranges = ["3", "i % 4", "4, -3, -2", "i % 5, 3", "1, i % 9, 3", "2, -2, i % 2 * 3 - 2"]
            write(f"for {choose('jk')} in range({choose(ranges)}):")
            self.block(depth + 1, True, length=3)
        else:
            write(f"n{depth} = i % 4")
            write(f"while n{depth} > 0:")
            write(f"    n{depth} -= 1")
            self.block(depth + 1, True)

    def call(self):
        results = [*self.variables, "j", "k"]
        lines = self.lines + [f"out{k}[i] = {name}" for k, name in enumerate(results)]
        parameters = ", ".join([*self.arrays, *(f"out{k}" for k in range(len(results)))])
        body = "".join(f"    {line}\n" for line in lines)
        kernel = run_cell(f"{PRELUDE}\n@gf.kernel\ndef f(i, {parameters}):\n{body}")["f"]
        dtypes = [float if self.mixes_types else self.type(name).dtype for name in results]
        outputs = [np.zeros(ROWS, dtype) for dtype in dtypes]
        return kernel, ROWS, *self.arrays.values(), *outputs


PRELUDE = """
W = (2, -1, 5)

@gf.kernel
def helper(i, a, x):
    for j in range(i % 3 + 1):
        if a[i - j] > x:
            return j
    return 3
"""


def is_accepted(call):
    """One is refused if Python would raise whenever it reached some line."""
    kernel, *arguments = call
    try:
        analyse(kernel._ir, tuple(map(type_of, arguments)))
    except gf.InputError as error:
        if not re.match(r"-?\d+ does not fit np|\w+ is not defined for", str(error)):
            raise
        return False
    return True


@cache
def calls():
    candidates = (RandomKernel(seed).call() for seed in count())
    return list(islice(filter(is_accepted, candidates), KERNELS))


@on_devices
def test_random_kernels(kind):
    assert_as_python(kind, calls(), may_raise=0.4, limits="64 bits of a kernel")


def test_random_kernels_compile_as_cuda(tmp_path):
    assert_compile_as_cuda(calls()[:4], tmp_path)
