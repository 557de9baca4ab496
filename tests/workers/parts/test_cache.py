"""`gf.CSRCache` by itself: its products, its updates and its lifetime."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow_workers.contract.csr import nbytes
from gpuflow_workers.contract.metrics import Metrics
from gpuflow_workers.devices.compilers import CUDACompiler
from gpuflow_workers.devices.cpu import CPUDevice
from gpuflow_workers.sparse import formats
from tests.conftest import on
from tests.helpers import T, assert_same, random_matrix, sample, total
from tests.workers.parts.caches import addresses, every, example, host, on_gpu, settings, usual
from tests.workers.sparse.products import formats_of, in_format

X = [1.0, 2, 3, 4, 5]


@usual
def test_the_product_its_scales_and_its_transpose(setting):
    cache, x = setting.cache(example()), setting.array(X)
    assert cache.matvec(x).tolist() == [24, 17, 13]
    y = setting.xp.ones(3)
    assert cache.matvec(x, y, 2, -1) is y and y.tolist() == [47, 33, 25]
    assert cache.matvec(x, setting.xp.full(3, np.nan)).tolist() == [24, 17, 13]
    for _ in range(2):
        assert cache.matvec(x[:3], transpose=True).tolist() == [5, 12, 10, 2, 6]
        assert cache.builds == 2
    assert ("cusparse" in cache.descriptor.description) == (setting.format == "cusparse")


@usual
def test_shuffled_rows_and_duplicates_leave_the_input_alone(setting):
    shuffled = sparse.csr_array(([3.0, 1, 2, 2, 5, 4, 1], [4, 0, 3, 0, 2, 1, 4], [0, 3, 5, 7]))
    assert setting.cache(shuffled).matvec(X).tolist() == [24, 17, 13]
    twice = sparse.csr_array(([1.0, 2, 3, 4], [1, 0, 1, 0], [0, 3, 4]))
    for matrix in (twice, twice.tocoo()):
        assert setting.cache(matrix).matvec([1.0, 10]).tolist() == [42, 4]
    assert (twice.data.tolist(), twice.indices.tolist()) == ([1, 2, 3, 4], [1, 0, 1, 0])


@usual
@pytest.mark.parametrize(
    ("name", "spoilt"),
    [("indices", [0, 2]), ("indices", [-1, 1]), ("indptr", [0, 2, 1]), ("data", [1, np.nan])],
)
def test_a_bad_matrix_is_refused_and_changes_nothing(setting, name, spoilt):
    cache, bad = setting.cache(example()), sparse.eye_array(2, format="csr")
    getattr(bad, name)[:] = spoilt
    with pytest.raises(gf.InputError):
        cache.update(bad)
    assert cache.matvec(X).tolist() == [24, 17, 13]


@usual
def test_bad_arguments_are_refused(setting):
    cache, read_only = setting.cache(example()), np.broadcast_to(0.0, 3)
    for arguments, message in [
        ((X[:4],), "x must have shape"),
        ((["a"] * 5,), "not supported"),
        ((X, np.zeros(4)), "y must have shape"),
        ((X, [0.0] * 3), "y must be a NumPy"),
        ((X, np.zeros(3, "f4")), "cannot take"),
        ((X, np.zeros(3), 1j), "cannot take"),
        ((X, read_only), "read-only"),
        ((X, None, 1, 1), "needs one"),
        ((X, None, np.ones(3)), "must be numbers"),
    ]:
        with pytest.raises(gf.InputError, match=message):
            cache.matvec(*arguments)
    with pytest.raises(gf.InputError, match="not a SciPy or CuPy sparse"):
        cache.update(np.eye(2))
    with pytest.raises(gf.InputError, match="past the limit"):
        cache.update(sparse.csr_array(([1.0], [2**31 + 5], [0, 1]), shape=(1, 2**31 + 10)))


@usual
def test_empty_matrices(setting):
    cache, x = setting.cache(sparse.csr_array((3, 3))), setting.array(X[:3])
    assert cache.matvec(x, setting.xp.full(3, np.nan)).tolist() == [0, 0, 0]
    assert cache.matvec(x, x, 1, 1).tolist() == [1, 2, 3]
    cache.update(sparse.csr_array((0, 3)))
    assert cache.matvec(x).shape == (0,)
    assert cache.matvec(x[:0], transpose=True).tolist() == [0, 0, 0]


@usual
@pytest.mark.parametrize(
    ("matrix", "vector", "alpha"),
    [("f4", "f4", 0.5), ("f4", "c16", 2), ("c8", "f4", 1 - 2j), ("i4", "i4", -3), ("?", "?", 1)],
)
def test_dtypes_are_promoted(setting, matrix, vector, alpha):
    random = np.random.default_rng(0)
    A, x = random_matrix(random, 301, 203, matrix), sample(random, 203, vector)
    y = setting.cache(A).matvec(setting.array(x), alpha=alpha)
    assert_same(host(y), A @ x if alpha == 1 else alpha * (A @ x), digits=4)


@usual
@pytest.mark.parametrize(("matrix", "vector"), [("u1", "u1"), ("i2", "i4"), ("i4", "u2")])
def test_narrow_integers_do_not_wrap(setting, matrix, vector):
    a, b = np.iinfo(matrix).max, np.iinfo(vector).max
    cache = setting.cache(sparse.csr_array(np.full((3, 3), a, matrix)))
    x = setting.array(np.full(3, b, vector))
    assert cache.matvec(x, alpha=1000).tolist() == [3000 * a * b] * 3
    assert cache.matvec(x, transpose=True).tolist() == [3 * a * b] * 3
    with pytest.raises(gf.InputError, match="cannot take a product of dtype int64"):
        cache.matvec(x, setting.array(np.zeros(3, "i4")))


@usual
@pytest.mark.parametrize("kind", ["coo", "csr", "csc"])
def test_repeated_narrow_entries_are_summed_without_wrapping(setting, kind):
    data, places = np.full(2, 200, "u1"), np.zeros(2, int)
    arrays = (data, (places, places)) if kind == "coo" else (data, places, [0, 2])
    A = getattr(sparse, f"{kind}_array")(arrays)
    assert setting.cache(A).matvec(setting.array(np.ones(1))).tolist() == [400]
    assert A.data.tolist() == [200, 200] and A.dtype == "u1"


@usual
def test_strided_and_overlapping_vectors(setting):
    n = 20_001
    cache, values = setting.cache(T(n)), np.sin(np.arange(2.0 * n))
    first, even, odd = slice(n), slice(0, None, 2), slice(1, None, 2)
    backwards = slice(n + 4, 4, -1)
    for x, y in [(even, odd), (first, first), (slice(1, n + 1), first), (first, backwards)]:
        for x_at, y_at in ((x, y), (y, x)):
            both, expected = setting.array(values), values.copy()
            expected[y_at] = 2 * (T(n) @ values[x_at]) + 3 * values[y_at]
            cache.matvec(both[x_at], both[y_at], 2, 3)
            assert_same(host(both), expected)
    packed = np.zeros(n, "i1, f8")["f1"]
    assert_same(cache.matvec(values[:n], packed), T(n) @ values[:n])


@on_gpu
def test_results_come_in_the_kind_given(setting):
    import cupyx.scipy.sparse

    cupy, matrix = setting.xp, cupyx.scipy.sparse.csr_matrix(example())
    for cache in (setting.cache(matrix), gf.CSRCache(matrix, device="cpu")):
        for xp, other in ((np, cupy), (cupy, np)):
            y = cache.matvec(xp.asarray(X))
            assert isinstance(y, xp.ndarray) and y.tolist() == [24, 17, 13]
            assert cache.matvec(xp.asarray(X), other.ones(3), 2, -1).tolist() == [47, 33, 25]
    cache = setting.cache(matrix)
    matrix.data *= 2
    assert cache.matvec(X).tolist() == [24, 17, 13]
    cache.update(matrix)
    assert cache.matvec(X).tolist() == [48, 34, 26]
    matrix.indices[0] = 5
    with pytest.raises(gf.InputError):
        cache.update(matrix)


@usual
def test_many_products_make_one_build_and_allocate_once(setting, monkeypatch):
    cache, x, y = setting.cache(T(100)), setting.xp.ones(100), setting.xp.empty(100)
    cache.matvec(x, y)
    held = addresses(cache)
    with monkeypatch.context() as patch:
        for name in ("empty", "to_device", "load", "borrowed"):
            patch.setattr(cache._device, name, None)
        for _ in range(1000):
            cache.matvec(x, y)
    assert cache.builds == 1 and addresses(cache) == held
    assert cache.buffer_size == sum(array.nbytes for array in cache.buffer) > 0
    assert y.tolist() == [1, *[0] * 98, 1]


@every
@pytest.mark.parametrize("skewed", [False, True])
def test_new_values_keep_the_analysis(setting, skewed, monkeypatch):
    random = np.random.default_rng(1)
    A, x = random_matrix(random, 3001, 3001, skewed=skewed), sample(random, 3001, "f8")
    cache, z = setting.cache(A), x + 1j * x[::-1] if setting.format == "cusparse" else x
    if setting.gpu_formats and setting.format == "auto":
        assert ("binned" in cache.descriptor.description) == skewed
    for _ in range(2):
        before = A @ x
        A.data[:] = sample(random, A.nnz, "f8")
        assert_same(cache.matvec(x), before)
        cache.update(A)
        assert_same(cache.matvec(z), A @ z)
        assert_same(cache.matvec(x, transpose=True), A.T @ x)
        monkeypatch.setattr(formats, "choose", None)
    assert cache.builds == 2


@usual
def test_another_structure_or_dtype_is_built_afresh(setting):
    cache, moved = setting.cache(example()), example()
    cache.matvec(X[:3], transpose=True)
    moved.indices[0] = 1
    for builds, matrix in [(4, moved), (6, moved.astype("f4"))]:
        cache.update(matrix)
        x = np.array(X, matrix.dtype)
        assert_same(cache.matvec(x), matrix @ x)
        assert_same(cache.matvec(x[:3], transpose=True), matrix.T @ x[:3])
        assert cache.builds == builds


@settings("cpu", "cuda")
@pytest.mark.parametrize(
    ("kind", "counts"), [("coded", [3, 255, 1, 256, 2, 999]), ("equal", [1, 1, 1, 2, 1, 999])]
)
def test_values_that_outgrow_their_codes_become_plain_once(setting, kind, counts):
    A, x, cache = T(400), np.sin(np.arange(400.0)), setting.cache()
    for turn, distinct in enumerate(counts):
        A.data[:] = np.arange(A.nnz) % distinct - turn
        cache.update(A)
        assert_same(cache.matvec(x), A @ x)
        assert (kind if turn < 3 else "plain") in cache.descriptor.description
        assert cache.builds == (1 if turn < 3 else 2)


@usual
def test_update_and_forget_hold_memory_flat(setting):
    cache, matrix, x = setting.cache(), example(), setting.array(X)
    for _ in range(1000):
        cache.update(matrix)
        cache.matvec(x)
        held = [weakref.ref(each) for each in (cache.descriptor, *cache.buffer)]
        cache.forget()
        assert all(each() is None for each in held)
    assert (cache.up_to_date, cache.buffer, cache.buffer_size) == (False, [], 0)


@usual
def test_copies_are_cold_and_a_swap_trades_plans(setting):
    warm = setting.cache(example())
    for cold in (copy.copy(warm), copy.deepcopy(warm), pickle.loads(pickle.dumps(warm))):
        assert warm.up_to_date and not cold.up_to_date and cold.builds == 0
        with pytest.raises(gf.Error, match="call update"):
            cold.matvec(X)
        cold.update(2 * example())
        assert repr(cold) == repr(warm)
    held = addresses(warm)
    warm.swap(cold)
    assert addresses(cold) == held
    assert (cold.matvec(X).tolist(), warm.matvec(X).tolist()) == ([24, 17, 13], [48, 34, 26])


@usual
def test_the_same_bits_on_every_product(setting):
    random = np.random.default_rng(5)
    cache = setting.cache(sparse.random_array((1000, 1000), density=0.25, dtype="f4", rng=random))
    x = setting.array(sample(random, 1000, "f4"))
    for transpose in (False, True):
        assert len({host(cache.matvec(x, transpose=transpose)).tobytes() for _ in range(50)}) == 1


def test_its_kernels_compile_as_cuda(tmp_path):
    pytest.importorskip("cupy", reason="install the nvrtc extra")
    device = CPUDevice(Metrics(), 1)
    device.slice_height = 32
    cache = gf.CSRCache(example(), device=device)
    cache.update(2 * example())
    assert cache.matvec(X, alpha=1j).tolist() == [48j, 34j, 26j]
    compiler = CUDACompiler("90")
    for code in device._functions:
        compiler.compile(compiler.render(code), tmp_path / "kernel")


@on("cpu", "cuda")
def test_it_is_what_a_worker_holds(engine):
    A = gf.csr(example())
    in_format(A, np.array(X)).compute()
    (prepared,) = formats_of(engine)
    part, rows = prepared.caches["inner"], A.to_scipy()
    assert type(part) is gf.CSRCache
    # The two share the offsets. A CPU's budget does not cover the stored rows.
    stored = nbytes(rows) * (engine.device == "cuda") - rows.indptr.nbytes
    assert total(engine, "matrix_bytes") == part.buffer_size + stored
    assert part.matvec(X).tolist() == [24, 17, 13]


@every
@pytest.mark.parametrize("skewed", [False, True])
def test_other_values_share_its_indices_and_leave_it_as_it_was(setting, skewed):
    random = np.random.default_rng(6)
    first = random_matrix(random, 301, 503, skewed=skewed)
    cache, x, y = setting.cache(first), sample(random, 503, "f8"), sample(random, 301, "f8")
    for values in (sample(random, first.nnz, "c16"), np.ones(first.nnz, "i8"), -first.data):
        other = sparse.csr_array((values, first.indices, first.indptr), first.shape)
        twin = cache.with_values(given := setting.array(values))
        given[:] = 0
        assert_same(twin.matvec(x), other @ x)
    assert twin.builds == 0
    assert setting.format == "cusparse" or set(addresses(twin)) & set(addresses(cache))
    assert_same(twin.matvec(y, transpose=True), other.T @ y)
    twin.update(3 * first)
    assert_same(cache.matvec(x), first @ x)
    cache.forget()
    assert_same(twin.matvec(x), 3 * first @ x)


@usual
def test_other_values_must_fit(setting):
    with pytest.raises(gf.Error, match="holds no matrix"):
        setting.cache().with_values(np.ones(7))
    with pytest.raises(gf.InputError, match=r"7 entries, but values has \(6,\)"):
        setting.cache(example()).with_values(np.ones(6))
    with pytest.raises(gf.InputError, match=r"nan|NaN"):
        setting.cache(example()).with_values(np.full(7, np.nan))
