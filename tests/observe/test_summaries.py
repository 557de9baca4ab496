"""What a notebook shows of matrices, arrays, engines and plans."""

import html
import re
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import dask.config
import numpy as np
import pytest
from scipy import sparse

import gpuflow as gf
from gpuflow.engine import summary_timeout
from gpuflow.engine.engine import backend_of, current_backend
from gpuflow.observe import matrix as matrix_display
from gpuflow.sparse.matrix import as_sparse
from gpuflow_workers.jobs import sparsity
from gpuflow_workers.primitives.orders import positions_of
from gpuflow_workers.sparse import block
from tests.conftest import on, threaded_cluster
from tests.helpers import T, explained, partition_of, random_matrix, total

MARKUP = '<img src="x">'


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(summary_timeout, "PATIENCE_SECONDS", 60)


@pytest.fixture
def shown(monkeypatch):
    """A matrix's HTML, with the facts that it is made from."""
    render = matrix_display.render

    def with_facts(name, **facts):
        return SimpleNamespace(html=render(name, **facts), **facts)

    monkeypatch.setattr(matrix_display, "render", with_facts)
    return lambda matrix: matrix._repr_html_()


def words(page):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*</style>|<.*?>", " ", page)).split())


def repeat_product(A):
    """Which gives it a format."""
    gf.loop(lambda x: A @ x, np.ones(A.shape[1]), steps=1).persist()


def assert_draws(picture, *terms):
    """Its counts are SciPy's, and its SVG marks just the cells that have any."""
    sums = [
        sparse.csr_array((np.ones(n), (np.arange(n) // side, np.arange(n))))
        for n, side in zip(terms[0].shape, picture.cell, strict=True)
    ]
    patterns = (sparse.csr_array((np.ones(t.nnz), t.indices, t.indptr), t.shape) for t in terms)
    expected = (sums[0] @ sum(patterns) @ sums[1].T).toarray()
    np.testing.assert_array_equal(picture.counts, expected)
    marked = np.zeros_like(expected)
    for run in re.findall(r"M(\d+) (\d+)\.5h(\d+)", "".join(picture.shades().values())):
        x, y, length = map(int, run)
        marked[y, x : x + length] += 1
    np.testing.assert_array_equal(marked, expected > 0)


@on("reference", "cpu", "cpu-3")
def test_the_picture_counts_what_scipy_does(engine, shown):
    random = np.random.default_rng(0)
    for shape in [(1, 1), (2, 700), (301, 130)]:
        host = random_matrix(random, *shape)
        A = gf.csr(host)
        assert_draws(*shown(A).pictures, host)
        assert_draws(*shown(A.T).pictures, host.T.tocsr())
        assert (data := as_sparse(A).pattern.data).prepared is None and data.splits is None
    assert "301 \N{MULTIPLICATION SIGN} 130 float64" in words(shown(A).html)
    assert_draws(*shown(gf.csr(sparse.csr_array((5, 3)))).pictures, sparse.csr_array((5, 3)))
    empty = shown(gf.csr(sparse.csr_array((0, 3))))
    assert (empty.pictures, empty.note, empty.entries) == ([], "", 0)


@on("reference", "cpu-3")
def test_lazy_and_traced_terms_are_drawn_and_not_computed(engine, shown):
    host, identity = (
        random_matrix(np.random.default_rng(1), 200, 200),
        sparse.eye_array(200).tocsr(),
    )
    A, B, v = gf.csr(host), gf.csr(T(200)), gf.arange(200.0)
    assert_draws(*shown(gf.diags(v)).pictures, identity)
    summaries = []

    def step(u):
        summaries.append(shown(u.max() * B + gf.diags(u) @ A + gf.diags(v)))
        assert "traced" in words(u._repr_html_())
        return u

    gf.loop(step, v, steps=1)
    assert_draws(*summaries[0].pictures, host, T(200), identity)
    assert "scalar * S1 + diags @ S2 + diags" in words(summaries[0].html)
    assert "pending" in repr(v)


@on("cpu-3")
def test_the_lines_and_the_table_are_those_of_the_products(engine, shown):
    host = sparse.vstack([sparse.csr_array(np.ones((20, 256))), T(256)[20:]], "csr")
    A = gf.csr(host)
    assert not shown(A).pictures[0].is_settled
    partition, summary = partition_of(A), shown(A)
    rows, (picture,) = partition.rows, summary.pictures
    assert rows != as_sparse(A).pattern.stored.rows and picture.is_settled
    assert picture.lines(0) == picture.lines(1) == list(rows.bounds[1:-1])  # a pixel a row
    assert f"halos travel {partition.halo} " in words(summary.html)
    repeat_product(A)
    formatted = shown(A)
    for rank, run in enumerate(rows.runs()):
        halo = np.setdiff1d(host[run].indices, np.arange(run.start, run.stop))
        count = 256 - rows.sizes[rank] if partition.halo == "all-gathered" else len(halo)
        facts = " ".join(f"{n:,}" for n in (rank, rows.sizes[rank], host[run].nnz, count))
        assert f"{facts} unformatted CSR" in words(summary.html)
        assert f"{facts} inner" in words(formatted.html)


@on("cpu")
def test_the_formats_are_those_that_the_values_have(engine):
    A = gf.csr(T(9))
    B = A.with_values(np.arange(25.0))
    gf.sync_out(A @ np.ones(9), B @ np.ones(9))
    assert "0 9 25 0 unformatted CSR" in words(A._repr_html_())
    repeat_product(A)
    description = gf.CSRCache(T(9), device="cpu").descriptor.description
    assert words(A._repr_html_()).endswith(f"0 9 25 0 inner {description}")
    assert "0 9 25 0 unformatted CSR" in words(B._repr_html_())
    assert "S1 + S2" in words((A + B)._repr_html_())


def row_positions(split):
    """Where each row lies, counting through the ranks in turn."""

    def positions(rank, split):
        comm = rank.communicator()
        return positions_of(comm, comm.positions(split), split, rank.store.orders)

    if not split.order:
        return np.arange(split.total)
    return np.concatenate(current_backend().ask(positions, split)).astype(np.int64)


@pytest.mark.alone
@pytest.mark.parametrize("order", ["cyclic", "rcm"])
def test_an_order_is_drawn_as_the_ranks_hold_it(order, shown, monkeypatch):
    monkeypatch.setattr(sparsity, "AT_ONCE", 97)  # the ranks need unequal numbers of turns
    host = random_matrix(np.random.default_rng(2), 300, 300, skewed=True)
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu"):
        with dask.config.set({"gpuflow.relabel": "rcm"}):
            A = gf.csr(host, split=gf.split.Cyclic(7) if order == "cyclic" else None)
        split = partition_of(A).rows
        ids = np.argsort(row_positions(split))
        summary = shown(A + gf.diags(np.ones(300)))
    yours, theirs = summary.pictures
    assert_draws(yours, host, sparse.eye_array(300).tocsr())
    assert_draws(theirs, host[ids][:, ids], sparse.eye_array(300).tocsr())
    assert not yours.lines(0) and theirs.splits == (split, split) and order in theirs.caption
    assert list(summary.parts[0].entries) == [host[ids[run]].nnz for run in split.runs()]


@on("reference")
def test_counting_takes_little_memory(engine, shown, monkeypatch):
    monkeypatch.setattr(sparsity, "AT_ONCE", 1 << 13)
    A = gf.csr(T(1_000_000))
    shown(gf.csr(T(3)))
    tracemalloc.start()
    try:
        (picture,) = shown(A).pictures
        assert tracemalloc.get_traced_memory()[1] < 3_000_000 and picture.counts.sum() == A.nnz
    finally:
        tracemalloc.stop()


@on("cpu")
def test_freed_rows_are_not_made_again(engine, monkeypatch):
    monkeypatch.setattr(block, "_WORTH_DROPPING", 0)
    calls = []
    A = gf.csr_from_rows(lambda a, b: calls.append(a) or T(9)[a:b], (9, 9))
    repeat_product(A)
    calls.clear()
    assert "0 9 25 0 inner" in (text := words(A._repr_html_())) and "freed its rows" in text
    assert not calls


@contextmanager
def running_a_job():
    started, released = threading.Event(), threading.Event()

    def items():
        started.set()
        released.wait()
        yield 1.0

    source = items()
    future = gf.sync_out(gf.loop(lambda x: gf.feed(source, like=x), 0.0, steps=1), wait=False)
    try:
        assert started.wait(60)
        yield
    finally:
        released.set()
        assert future.result() == 1


@on("reference", "cpu", "cpu-3")
def test_a_summary_does_not_wait_for_a_job(engine):
    A = gf.csr(T(50))
    with running_a_job():
        assert re.search("148 entries .*the engine is busy", words(A._repr_html_()))
        assert "No counters" not in words(engine._repr_html_())
    assert "<svg" in A._repr_html_()


@on("cpu-3")
def test_nor_for_another_engines_job(engine, client3, monkeypatch):
    A = gf.csr(T(50))
    with gf.Engine(client3, device="cpu"), running_a_job(), monkeypatch.context() as patch:
        patch.setattr(summary_timeout, "PATIENCE_SECONDS", 0.2)
        assert "the workers are busy" in words(A._repr_html_())
    assert (A.to_scipy() != T(50)).nnz == 0


@pytest.mark.alone
def test_lost_and_closed_values_still_have_summaries():
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu") as engine:
        A = gf.csr(T(50))
        x = gf.loop(lambda x: A @ x, gf.arange(50.0), steps=1)
        with dask.config.set({"gpuflow.retries": 0}), gf.Engine(client, device="cpu") as frail:
            B, y = gf.csr(T(50)), gf.zeros(50, split=gf.split.Block()).persist()
            client.sync(client.cluster.workers[0].close)
            assert backend_of(frail).group.has_lost(within=30)
            assert "was lost" in words(B._repr_html_()) and "was lost" in words(y._repr_html_())
        assert re.search("148 entries .*No picture: .*lost", words(A._repr_html_()))
    for page in (A._repr_html_(), x._repr_html_(), engine._repr_html_()):
        assert "is closed" in words(page)


@on("cpu-3")
def test_an_arrays_summary_runs_nothing(engine):
    x, before = gf.sync_in(np.ones((3000, 2), "f4"), split=gf.split.Block()), total(engine, "gangs")
    assert "3,000 \N{MULTIPLICATION SIGN} 2 values float32 23.44 kiB pending" in words(
        x._repr_html_()
    )
    assert "2.5 float64 on the host" in words(gf.sync_in(2.5)._repr_html_())
    assert total(engine, "gangs") == before
    assert "Rows by rank: (1000, 1000, 1000)" in words(x.persist()._repr_html_())


@on("cpu")
def test_an_engines_summary_has_memory_and_a_link(engine, monkeypatch):
    (counters,) = engine.stats().values()
    held = {"array_bytes": 1024, "matrix_bytes": 2048, "working_bytes": 1024, "budget_bytes": 8192}
    monkeypatch.setattr(engine, "stats", lambda: {MARKUP: counters | held})
    monkeypatch.setattr(gf.Engine, "dashboard_link", 'http://127.0.0.1/"x', raising=False)
    page = engine._repr_html_()
    assert f"{MARKUP} 4.00 kiB of 8.00 kiB" in words(page) and MARKUP not in page
    assert re.findall(r"; width: ([\d.]+)%", page) == ["12.5", "25.0", "12.5"]
    assert 'href="http://127.0.0.1/&#34;x"' in page
    monkeypatch.setattr(engine, "stats", lambda: 1 / 0)
    assert "No counters: division by zero" in words(engine._repr_html_())


@on("reference", "cpu-3")
def test_a_notebook_gets_the_plan_once_with_the_words_of_its_text(engine, capsys, monkeypatch):
    A = gf.csr(T(3000))
    x = gf.loop(lambda u: 0.5 * u + 0.25 * (A @ u) / (u @ u), gf.sync_in(np.ones(3000)), steps=9)
    text, published = explained(capsys, x), []
    if engine.device != "reference":
        assert text.count("sync in") == 2 and re.search(r"sync in \d+ scalars", text)
    shell = SimpleNamespace(kernel=None, compile=SimpleNamespace(format_code_name=lambda _: None))
    notebook = SimpleNamespace(get_ipython=lambda: shell, publish_display_data=published.append)
    monkeypatch.setitem(sys.modules, "IPython", notebook)
    monkeypatch.setitem(sys.modules, "IPython.display", notebook)
    assert explained(capsys, x) == ""
    (bundle,) = published
    assert bundle["text/plain"] + "\n" == text
    page = words(bundle["text/html"]).replace(",", "")
    assert all(line.strip().replace(",", "") in page for line in text.splitlines()[1:])
    rules = re.findall(r"([^{}]+)\{", re.search(r"(?s)<style>(.*)</style>", bundle["text/html"])[1])
    assert rules and all(rule.strip().startswith(".gpuflow-summary") for rule in rules)


def test_importing_gpuflow_imports_no_display():
    script = "import gpuflow, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    displays = [name for name in modules if name.startswith(("gpuflow.observe.", "graphviz"))]
    assert displays == ["gpuflow.observe.progress"]


@on("cpu")
def test_the_job_of_a_picture_has_a_name(engine, shown):
    shown(gf.gallery.poisson2d(4))
    assert {job["name"] for job in engine.stats().jobs if job["kind"] == "summary"} == {"matrix"}
