import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import EVERY, on, threaded_cluster
from tests.helpers import T, total


@on(*EVERY)
def test_nothing_moves_but_by_a_sync_and_its_bytes_are_counted(engine):
    def moved():
        return [total(engine, name) - old for name, old in before.items()]

    A, u, v = gf.csr(T(4)), np.ones(4), np.full(4, 9.0)
    before = {name: total(engine, name) for name in ("bytes_in", "bytes_out", "array_bytes")}
    counted = engine.device != "reference"
    with gf.region(u=u, v=v) as r:
        assert moved() == [0, 0, 0] and r.describe("u").newer == "host"
        r.sync_in("u")
        u[:] = 5
        assert moved() == [32 * counted, 0, 32 * counted] and r.describe("u").newer == "neither"
        r["v"] = A @ r["u"]
        assert r.describe("v").newer == "device" and v.tolist() == [9] * 4
        r.sync_out("v")
        assert v.tolist() == [1, 0, 0, 1] and r.describe("v").newer == "neither"
        r["u"] = r["v"] + 1
    assert u.tolist() == [5] * 4 and moved() == [32 * counted, 32 * counted, 0]


@on("cpu", "cpu-2", "cuda")
def test_leaving_by_an_exception_frees_the_mirrors_and_the_host_array(engine):
    u, held = np.ones(5000), total(engine, "array_bytes")
    with pytest.raises(ZeroDivisionError), gf.region(u=u) as r:
        r.sync_in()
        r["u"] = (r["u"] * 2).persist()
        divmod(1, 0)
    assert total(engine, "array_bytes") == held and (u == 1).all()
    with gf.region(again=u[::2]) as r:
        r["again"] = gf.arange(2500)
        r.sync_out()
    assert u[:5].tolist() == [0, 1, 1, 1, 2]


def test_describe_gives_each_workers_rows_under_every_split():
    def rows(n, split):
        with gf.region(u=(u := np.arange(n))) as r:
            assert r.describe("u").buffers is None
            r.sync_in("u", split=split)
            found = r.describe("u")
        held = [[row for run in runs for row in run] for runs in found.ranges]
        assert (found.name, found.split) == ("u", split or gf.split.Block()) and found.host is u
        assert [buffer.nbytes for buffer in found.buffers] == [8 * len(own) for own in held]
        return held

    with threaded_cluster(4) as client, gf.Engine(client, device="cpu"):
        assert rows(10, None) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
        assert list(map(len, rows(9, gf.split.Block()))) == [3, 3, 3, 0]
        assert rows(10, gf.split.Cyclic(1)) == [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]
        assert rows(10, gf.split.Cyclic(2)) == [[0, 1, 8, 9], [2, 3], [4, 5], [6, 7]]
        assert list(map(len, rows(10, gf.split.GBlock((2, 0, 5, 3))))) == [2, 0, 5, 3]
        with pytest.raises(gf.InputError, match="does not split 11 rows"):
            rows(11, gf.split.GBlock((2, 0, 5, 3)))


@on("reference", "cpu", "cuda")
def test_every_misuse_is_an_error_that_changes_nothing(engine):
    u, small = np.ones(4), np.zeros(4, np.int8)
    with gf.region(u=u, small=small) as r:
        for read in (lambda: r["u"], lambda: r.sync_out("u")):
            with pytest.raises(gf.Error, match="u has no value on the devices yet"):
                read()
        with pytest.raises(gf.InputError, match="no 'w'; it has u, small"):
            r.sync_in("u", "w")
        with pytest.raises(gf.InputError, match="again is already in an open region, as u"):
            gf.region(again=u[1:]).__enter__()
        for value in (np.ones(5), 1.0, np.ones(4) * 1j):
            with pytest.raises(gf.InputError, match=r"u is float64\[4\], and cannot hold"):
                r["u"] = value
        for large in (300, 2**32):
            r["u"], r["small"] = np.zeros(4), np.full(4, large)
            with pytest.raises(gf.InputError, match="a value of small is too much"):
                r.sync_out()
    assert u.tolist() == [1] * 4 and not small.any()
    with pytest.raises(gf.Error, match="the region is not open"):
        r.sync_in("u")
    with pytest.raises(gf.InputError, match="u must be a NumPy array"):
        gf.region(u=[1, 2])
