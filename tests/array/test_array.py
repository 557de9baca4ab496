"""An expression of `gf.Array`s gives what NumPy gives."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import gpuflow as gf
from tests.conftest import on
from tests.helpers import T, assert_same, sample, total

N = 1500
EXPRESSIONS = {
    "promotion": lambda x, X, k: [x * 2, x + 1j, x * np.float64(2), k / 2, k * 0.5, k + True, 2**x],
    "operators": lambda x, X, k: [-x, abs(k), k // 4, k % 3, x**2, ~(x > 0) | (k >= 1), x != x],
    "broadcasting": lambda x, X, k: [X * x[:, None], X - X[0], x[None] + X.T, X[:, :1] * X],
    "where": lambda x, X, k: [np.where(k, x, 0), np.where(x > 0, 1, 2.5), np.clip(x, -0.5, None)],
    "complex": lambda x, X, k: [X.real, np.imag(X), X.conj(), x.imag, abs(X)],
    "sums": lambda x, X, k: [
        X.sum(),
        X.sum(0),
        np.sum(X, -1, keepdims=True),
        k.sum(),
        (x > 0).sum(),
    ],
    "extremes": lambda x, X, k: [x.min(), np.max(k), X.real.max(0), k.any(), np.all(abs(X) > 0, 1)],
    "products": lambda x, X, k: [x @ x, X.T @ X, X.conj().T @ x, x @ X, np.vdot(X, X), X @ X[:3]],
    "norms": lambda x, X, k: [
        np.linalg.norm(v, *rest) for v, *rest in [(X,), (k,), (x, 1), (x, np.inf), (X, 2, 0)]
    ],
    "indexing": lambda x, X, k: [
        x[-1],
        X[7],
        X[:, 1],
        X[7, 2],
        x[[5, 5, -2]],
        k[::-3],
        X[2:9, 1:],
        (x > 0)[1:],
    ],
    "masks": lambda x, X, k: [x[np.arange(N) % 7 == 0], X[..., [2, 0]], x[:0], x[abs(k)]],
    "stacks": lambda x, X, k: [np.column_stack([x, X, k]), np.zeros_like(X), np.dot(x, 2.0)],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions_agree_with_numpy(engine, name):
    random = np.random.default_rng(1)
    hosts = sample(random, N, "f4"), sample(random, (N, 3), "c16"), sample(random, N, "i4")
    actual = gf.sync_out(*EXPRESSIONS[name](*map(gf.sync_in, hosts)))
    for got, wanted in zip(actual, EXPRESSIONS[name](*hosts), strict=True):
        assert_same(got, wanted)


@on("reference")
def test_the_usual_methods(engine):
    def results(A, X):
        spread = [X.mean(), X.var(0, ddof=1), X.std(1, keepdims=True), X.argmin(), X.argmax(0)]
        return [*spread, A.dot(X.copy()), X.sum().item()]

    host = sample(np.random.default_rng(0), (4, 2), "f8")
    for pair in zip(results(gf.csr(T(4)), gf.sync_in(host)), results(T(4), host), strict=True):
        assert_same(*pair)
    total = gf.sync_in(host).sum()
    assert "pending" in f"{total}" and f"{total:.2e}" == f"{host.sum():.2e}"


def test_set_leaves_the_old_array_alone(engine):
    host = np.arange(3.0 * N).reshape(N, 3)
    X = gf.sync_in(host) + 0
    changed = X.at[:, -1].set(7).at[4].set(np.ones(3)).at[N - 1, 0].set(-1)
    expected = host.copy()
    expected[:, -1], expected[4], expected[N - 1, 0] = 7, 1, -1
    assert_same(changed.compute(), expected)
    assert_same(X.compute(), host)


@pytest.mark.parametrize("width", [4, 40])
def test_products_stop_at_a_traced_column(engine, width):
    random = np.random.default_rng(2)
    X, y, c = (sample(random, shape, "c16") for shape in [(N, width), N, width])
    X[:, 3:] = np.nan
    first = gf.sync_in(X)[:, : gf.sync_in(3)]
    projected, combined = gf.sync_out(first.conj().T @ y, first @ c)
    assert_same(projected, np.pad(X[:, :3].conj().T @ y, (0, width - 3)))
    assert_same(combined, X[:, :3] @ c[:3])


def test_single_precision_sums_do_not_drift(engine):
    ones = np.full(300_000, 0.1, "f4")
    assert_same(gf.sync_in(ones).sum().compute(), ones.sum(), digits=6)


def test_empty_arrays(engine):
    x = gf.sync_in(np.zeros(0), split=gf.split.Block())
    doubled, summed, wide = gf.sync_out(2 * x, x.sum(), (x[:, None] + np.ones(3)).sum(0))
    assert doubled.shape == (0,) and summed == 0 and wide.tolist() == [0, 0, 0]


@on("reference", "cpu")
def test_values_are_taken_at_the_call_and_given_as_copies(engine):
    host = np.ones(4)
    x = gf.sync_in(host)
    y = x + host
    host[:] = 5
    for array in (x, y, x.sum()):
        np.asarray(array)[...] = -1
    assert [a.tolist() for a in gf.sync_out(x, y, copy.deepcopy(y))] == [[1] * 4, [2] * 4, [2] * 4]


@on("cpu", "cuda")
def test_a_sync_runs_only_ancestors_and_keeps_what_is_held(engine):
    x = gf.sync_in(np.ones(N))
    held, unrelated = x + 1, gf.check(False, x, "never run")
    assert float((held * 3).sum()) == 6 * N
    assert "computed" in repr(held) and "pending" in repr(unrelated)
    assert total(engine, "array_bytes") == 2 * 8 * N
    del x, held, unrelated
    assert total(engine, "array_bytes") == 0


@on("cpu", "cuda")
def test_a_plain_while_loop_has_flat_memory_and_few_plans(engine):
    A, r = gf.csr(T(400)), gf.sync_in(np.ones(400))
    x, p, history = np.zeros_like(r), r, []
    while float(rr := r @ r) > 1e-16:
        alpha = rr / (p @ (q := A @ p))
        x, r = x + alpha * p, r - alpha * q
        p = r + (r @ r) / rr * p
        history.append((total(engine, "array_bytes"), len(engine._backend._plans)))
    assert_same(T(400) @ x.compute(), np.ones(400), digits=8)
    assert len(history) == 200
    assert np.array_equal(np.max(history[:100], axis=0), np.max(history, axis=0))


@on("cpu")
@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (TypeError, "np.unique.*np.sort", np.unique),
        (TypeError, r"np.sum of a gf.Array takes only \(a, axis", lambda x: np.sum(x, initial=1)),
        (TypeError, r"np.add.at, write x.at", lambda x: np.add.at(x, [0], 1)),
        (TypeError, "scipy.special.zeta|_zeta", lambda x: special.zeta(x, 1)),
        (AttributeError, r"'sort'.*np.sort\(x\)", lambda x: x.sort()),
        (AttributeError, r"'tolist'.*compute", lambda x: x.tolist()),
        (AttributeError, "np.sin may take", lambda x: gf.sin(x)),
        (TypeError, "gf.csr", lambda x: T(4) @ x),
        (TypeError, "np.linalg.svd", np.linalg.svd),
        (TypeError, r"y = y \+ x", lambda x: np.ones(4).__iadd__(x)),
        (TypeError, "gf.diags", lambda x: gf.diags(x) + 1),
        (gf.InputError, "workers=2", lambda x: gf.Engine(2)),
        (TypeError, "np.modf", np.modf),
        (TypeError, "out=", lambda x: np.add(x, 1, out=np.ones(4))),
        (TypeError, "np.subtract.reduce", np.subtract.reduce),
        (TypeError, "sync the array out", list),
        (TypeError, "immutable", lambda x: x.__setitem__(0, 1)),
        (TypeError, "np.where", lambda x: x[x > 0]),
        (gf.InputError, "gf.csr", lambda x: x @ T(4)),
        (IndexError, "index 4 is out of range", lambda x: x[4]),
        (IndexError, "test_array.py", lambda x: x[gf.sync_in(-5)].compute()),
        (gf.InputError, r"\(4,\) and \(3,\)", lambda x: x + np.ones(3)),
        (gf.InputError, "at most 32", lambda x: x[(None,) * 32]),
        (gf.InputError, "no maximum", lambda x: x[:0].max()),
        (gf.InputError, "imaginary", lambda x: x.at[0].set(1j)),
        (gf.InputError, "not supported", lambda x: gf.sync_in(["a"])),
        (gf.InputError, "does not split 4", lambda x: gf.sync_in(x, split=gf.split.GBlock([3]))),
    ],
)
def test_what_cannot_be_done_says_why(engine, error, message, action):
    with pytest.raises(error, match=message):
        action(gf.sync_in(np.ones(4)))


@on("reference", "cpu")
def test_a_state_is_synced_out_in_its_own_form(engine):
    state = gf.loop(lambda s: s, {"u": np.ones(2), "rest": (2**53 + 1, 0.5)}, steps=1)
    host, plain = gf.sync_out(state, [1, 2])
    assert host["u"].tolist() == [1, 1] and plain.tolist() == [1, 2]
    assert host["rest"] == gf.sync_out(state["rest"], wait=False).result() == (2**53 + 1, 0.5)
    assert host["rest"][0].dtype == np.int64


def test_an_input_can_be_synced_out_beside_its_results(engine):
    x = gf.sync_in([1.0, 2.0])
    y = x + 1
    for _ in range(2):
        assert [a.tolist() for a in gf.sync_out(x, y, y, x * y)] == [[1, 2], [2, 3], [2, 3], [2, 6]]


@on("reference", "cpu")
def test_promotion_with_narrow_hosts_and_huge_python_integers(engine):
    def results(k, x):
        narrow = [x * np.int8(2), x + np.ones(2, "u1"), x @ np.ones(2, "i2"), np.dot(2, k)]
        huge = [k < 2**40, k == -(10**30), np.clip(k, 0, 2**40), np.where(k > 0, x, 10**30)]
        return [*narrow, *huge, k[:0].all(), k[:0].any()]

    hosts = np.array([3, -4], "i4"), np.ones(2, "f4")
    for pair in zip(gf.sync_out(*results(*map(gf.sync_in, hosts))), results(*hosts), strict=True):
        assert_same(*pair)
    with pytest.raises(gf.InputError, match="negative integer power"):
        (2 ** gf.sync_in(hosts[0])).compute()


@on("cpu")
def test_a_slice_builds_no_matrix(engine):
    x = gf.sync_in(np.arange(N))
    assert {int((x[1:] - x[:-1]).sum()) for _ in range(5)} == {N - 1}
    assert total(engine, "matrix_builds") == total(engine, "matrix_bytes") == 0


@on("cpu")
def test_threads_can_share_a_pending_value(engine):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(40):
                y = sum([gf.sync_in(np.ones(3))] * 10)
                sums = pool.map(lambda k, y=y: float((y + k).sum()), range(4))
                assert list(sums) == [30, 33, 36, 39]
    finally:
        sys.setswitchinterval(interval)


def test_a_dlpack_array_is_taken_as_it_is_at_the_call(engine):
    host = np.arange(5, dtype=np.float32)

    class Foreign:
        __dlpack__, __dlpack_device__ = host.__dlpack__, host.__dlpack_device__

    x = gf.sync_in(Foreign())
    host[:] = 0
    assert_same(x.checkpoint().compute(), np.arange(5, dtype=np.float32))


@on("reference")
def test_an_older_dlpack_producer_is_read(engine):
    class Older:
        def __dlpack__(self, stream=None):
            return np.arange(3.0).__dlpack__()

        def __dlpack_device__(self):
            return 1, 0

    assert gf.sync_in(Older()).compute().tolist() == [0, 1, 2]
