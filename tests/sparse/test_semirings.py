"""`gf.product` is NumPy's fold of each row."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.sparse.csgraph import dijkstra

import gpuflow as gf
from tests.array.cases import awkward, in_a_step
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix, sample

ORDERED = [
    (np.minimum, np.add),
    (np.maximum, np.multiply),
    (np.maximum, np.minimum),
    (np.add, np.less),
    (np.minimum, np.greater),
    (np.logical_or, np.logical_and),
    (np.logical_and, np.multiply),
    (np.logical_xor, np.not_equal),
]
OF_NUMBERS = [(np.add, np.subtract), (np.multiply, np.add)]
OF_BITS = [(np.bitwise_or, np.bitwise_and), (np.bitwise_and, np.bitwise_xor)]
OF_REALS = [(np.logaddexp, np.add), (np.fmax, np.subtract), (np.add, np.hypot)]
SEMIRINGS = {
    "bool": ORDERED + OF_BITS,
    "int32": ORDERED + OF_NUMBERS + OF_BITS,
    "int64": ORDERED + OF_NUMBERS + OF_BITS,
    "float32": ORDERED + OF_NUMBERS + OF_REALS,
    "float64": ORDERED + OF_NUMBERS + OF_REALS,
    "complex64": OF_NUMBERS,
    "complex128": OF_NUMBERS,
}


def by_rows(host, x, add, multiply):
    with np.errstate(all="ignore"):
        terms = multiply(host.data.reshape(-1, *[1] * (x.ndim - 1)), x[host.indices])
        options = {"dtype": terms.dtype} if terms.dtype.kind == "i" else {}  # or it widens them
        if add.__name__.startswith("logical"):
            options = {}
        elif add in (np.fmin, np.fmax):
            options["initial"] = np.nan
        elif add.identity is None:
            ends = {"b": (False, True), "f": (-np.inf, np.inf)}.get(terms.dtype.kind)
            ends = ends or (np.iinfo(terms.dtype).min, np.iinfo(terms.dtype).max)
            options["initial"] = ends["min" in add.__name__]
        return np.array([add.reduce(terms[a:b], **options) for a, b in pairwise(host.indptr)])


@on("reference")
@pytest.mark.parametrize("dtype", SEMIRINGS)
def test_each_row_is_numpys_fold(engine, dtype):
    random = np.random.default_rng(0)
    for host in (random_matrix(random, 30, 20, dtype), T(20, dtype)[:, :0]):
        A, make = gf.csr(host), sample if "complex" in dtype else awkward
        for add, multiply in SEMIRINGS[dtype]:
            for shape in (host.shape[1:], (host.shape[1], 3)):
                x = make(random, shape, dtype)
                result = gf.product(A, x, add=add, multiply=multiply).compute()
                assert_same(result, by_rows(host, x, add, multiply))


@on("cpu", "cpu-sliced", "cpu-3", "cuda", "cuda-nccl-3")
@pytest.mark.parametrize("is_banded", [False, True])
def test_padding_in_a_format_is_no_entry(engine, is_banded):
    random, n = np.random.default_rng(0), 1500
    host = T(n) if is_banded else random_matrix(random, n, n, skewed=True)
    A, x = gf.csr(host), awkward(random, n, float)
    semirings = [(np.minimum, np.add), (np.add, np.less), (np.fmax, np.multiply)]

    def products(x):
        return [gf.product(A, x, add=add, multiply=multiply) for add, multiply in semirings]

    expected = [by_rows(host, x, *semiring) for semiring in semirings]
    as_it_lies = products(x)
    formatted = gf.loop(lambda state: (state[0], products(state[0])), (x, as_it_lies), steps=1)[1]
    for pair in zip(gf.sync_out(*as_it_lies, *formatted), expected * 2, strict=True):
        assert_same(*pair)


@on("reference", "cpu", "cuda")
def test_min_plus_finds_scipys_shortest_paths(engine):
    host = abs(random_matrix(np.random.default_rng(0), 300, 300))
    source = int(np.diff(host.indptr).argmax())
    into, start = gf.csr(host).T, np.where(np.arange(300) == source, 0, np.inf)

    def relax(d):
        return np.minimum(d, gf.product(into, d, add=np.minimum, multiply=np.add))

    assert_same(gf.loop(relax, start, steps=300).compute(), dijkstra(host, indices=source))


@on("reference")
def test_the_operands_promote_and_the_values_may_be_traced(engine):
    random = np.random.default_rng(0)
    host, x = random_matrix(random, 9, 9, "int32"), sample(random, 9, "float32")
    A, expected = gf.csr(host), by_rows(host, x, np.maximum, np.subtract)

    def product(values):
        return gf.product(A.with_values(values), x, add=np.maximum, multiply=np.subtract)

    assert_same(in_a_step(product, expected, A.data).compute(), expected)


@on("reference")
def test_what_is_no_semiring_is_refused_with_the_users_line(engine):
    A, x = gf.csr(T(3)), np.ones(3)
    for options in ({"add": np.subtract}, {"add": min}, {"multiply": np.sin}):
        with pytest.raises(gf.InputError, match=r"test_semirings\.py.*must be"):
            gf.product(A, x, **options)
    for operand, add in [(1j * x, np.minimum), (x, np.bitwise_or)]:
        with pytest.raises(TypeError, match=r"test_semirings\.py.*no product"):
            gf.product(A, operand, add=add)
    with pytest.raises(gf.InputError, match="cannot multiply"):
        gf.product(A, np.ones(4), add=np.minimum)
