"""Files on a web server, and the secrets in their URLs."""

import base64
import gzip
import io
import logging
import pickle
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
from distributed import futures_of

import gpuflow as gf
from gpuflow.cli import common
from gpuflow.io import limits
from gpuflow.io.edge_parts import read_edge_parts
from gpuflow.io.matrices import read_matrix
from gpuflow.io.vectors import read_vector
from gpuflow_workers.support.urls import Redacted
from tests.cli.test_cli import run
from tests.conftest import on
from tests.io.graphs import edges, through_engine
from tests.io.test_archives import COLLECTION, MATRIX, tar_gz, zip_

ROWS = "".join(f"{k},{k + 1}\n" for k in range(10, 20))
EDGES = {(k, k + 1): 1 for k in range(10, 20)}
SECRET = "hunter2"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append((self.path, self.headers))
        body, headers = server.files.get(path, b""), dict(server.headers.get(path, {}))
        body = body.encode() if isinstance(body, str) else body
        status = 302 if "Location" in headers else 200 if path in server.files else server.absent
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and server.ranges and status == 200:
            status, size, body = 206, len(body), body[int(wanted[1]) : int(wanted[2]) + 1]
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{size}"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.headers, self.requests = {}, {}, []
        self.ranges, self.absent = True, 404
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_):
        """A reader hangs up once it has what it wants."""

    def signed(self, path):
        return f"{self.url.replace('//', f'//ann:{SECRET}@')}{path}?sig={SECRET}"


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def parquet():
    buffer = io.BytesIO()
    pd.DataFrame(list(EDGES), columns=["u", "v"]).to_parquet(buffer, row_group_size=4)
    return buffer.getvalue()


@on("cpu", "cpu-3")
@pytest.mark.parametrize("ranges", [True, False])
def test_every_form_with_its_query_sent_as_given(engine, server, ranges):
    packed, query = gzip.compress(ROWS.encode()), "?sig=a%2Fb%3d+c::d&x=[*]"
    server.ranges = ranges
    server.files = {
        "/e.csv": ROWS,
        "/e.csv.gz": packed,
        "/download": packed,
        "/marked.csv.gz": packed,
        "/marked.csv": packed,
        "/e.zip": zip_({"e.csv": ROWS}),
        "/e.parquet": parquet(),
    }
    server.headers = {name: {"Content-Encoding": "gzip"} for name in server.files if "mark" in name}
    for path in server.files:
        assert through_engine(server.url + path + query) == EDGES
    assert {path for path, _ in server.requests} == {path + query for path in server.files}


def test_a_server_with_ranges_is_read_in_blocks(server):
    server.files = {"/e.csv": ROWS}
    for server.ranges, parts in ((True, 3), (False, 1)):
        with dask.config.set({"gpuflow.block-size": 16}):
            assert len(read_edge_parts(f"{server.url}/e.csv", scheduler="sync").chunks) == parts


def test_a_large_file_from_a_server_without_ranges(server, monkeypatch, refusal):
    values, buffer = np.arange(900_000.0), io.BytesIO()
    np.save(buffer, values)
    text = f"from,to,note\n1,2,{'x' * 1000}\n" + f"2,3,{'x' * 1000}\n" * 7000 + "3,4,x\n"
    server.ranges, server.files = False, {"/b.npy": buffer.getvalue(), "/e.csv": text}
    assert np.array_equal(read_vector(f"{server.url}/b.npy"), values)
    assert edges(f"{server.url}/e.csv", block_size="1 MiB").keys() == {(1, 2), (2, 3), (3, 4)}
    server.files["/e.csv"] = text * 2
    monkeypatch.setattr(limits, "machine_memory", lambda: 2**26)
    assert f"holds {2 * len(text):,} bytes," in refusal(edges, f"{server.url}/e.csv")


@pytest.mark.parametrize("ranges", [True, False])
def test_archives(server, ranges):
    server.ranges = ranges
    server.files = {"/a.tar.gz": tar_gz(COLLECTION), "/a.zip": zip_({"a.csv": ROWS, "b.txt": "x"})}
    for cache in ("", "simplecache::"):
        assert read_matrix(cache + server.signed("/a.tar.gz")).nnz == 2
        assert read_vector(cache + server.signed("/a.tar.gz")).tolist() == [5, 6]
        assert edges(f"zip://*.csv::{cache}{server.signed('/a.zip')}") == EDGES


def test_spaces_redirects_and_pages_of_links(server):
    page = '<html><a href="a%20b.csv">a</a> <a href="notes.txt">b</a></html>'
    server.files = {"/links/a%20b.csv": ROWS, "/links/": page, "/links": page}
    server.headers = {"/old": {"Location": "/links/a%20b.csv?sig=a%2Fb"}}
    for path in ("/links/a b.csv", "/links/*.csv", "/old"):
        assert edges(server.url + path) == EDGES
    assert server.requests[-1][0] == "/links/a%20b.csv?sig=a%2Fb"


def test_a_cut_file_is_refused_though_the_server_calls_it_an_encoding(server, refusal):
    server.files = {"/e.csv.gz": gzip.compress(ROWS.encode())[:-9]}
    server.headers = {"/e.csv.gz": {"Content-Encoding": "gzip"}}
    assert "truncated" in refusal(edges, f"{server.url}/e.csv.gz")


@on("cpu", "cpu-3")
def test_credentials_reach_the_server(engine, server, monkeypatch):
    server.files = {"/e.csv": ROWS}
    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"X-Token": "t"}})
    assert through_engine(server.signed("/e.csv")) == EDGES
    basic = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()
    assert {(sent["Authorization"], sent["X-Token"]) for _, sent in server.requests} == {
        (basic, "t")
    }


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ann:s@host:8/a.csv?sig=s#s", "https://host:8/a.csv"),
        ("https://token@host/a@b.csv?s s", "https://host/a@b.csv"),
        ("https://ann@mail.org:s@s@host/a", "https://host/a"),
        ("ftp://ann:s/s?s@host/a", "ftp://host/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("http://[::1]:80/a?s::s", "http://[::1]:80/a"),
        (
            "zip://*.csv::simplecache::sftp://ann:s@host/a.zip",
            "zip://*.csv::simplecache::sftp://host/a.zip",
        ),
        ("az://links/part-?.csv?sv=1&sig=s", "az://links/part-?.csv"),
        ("a@b/c?d=e.csv", "a@b/c?d=e.csv"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    sent = pickle.loads(pickle.dumps(Redacted(url)))
    assert (sent, repr(sent), sent.whole) == (shown, repr(shown), url)


@pytest.mark.parametrize("read", [edges, read_matrix, read_vector])
@pytest.mark.parametrize("absent", [403, 404])
def test_no_secret_in_errors_or_logs(server, read, absent, caplog):
    caplog.set_level(logging.DEBUG)
    server.absent, server.files = absent, {"/bad.csv": "1,2\n3,\n"}
    for url in map(server.signed, ("/absent.zip", "/bad.csv")):
        for chain in (
            url,
            f"simplecache::{url}",
            f"zip://a.csv::{url}",
            f"{url} {SECRET}'{SECRET}",
        ):
            with pytest.raises(gf.InputError) as caught:
                read(chain)
            error = caught.value
            assert server.url in str(error) and SECRET not in repr(error)
            assert error.__cause__ is None and error.__context__ is None
    assert caplog.text and SECRET not in caplog.text


def test_no_secret_on_a_cluster(server, client2):
    server.files = {"/e.csv": ROWS}
    read = read_edge_parts(server.signed("/e.csv"), scheduler=client2)
    with pytest.raises(gf.InputError, match="the workers must be able") as caught:
        read_edge_parts(server.signed("/absent.csv"), scheduler=client2)

    def shown(dask_scheduler):
        specs = [
            (task.key, task.run_spec, task.run_spec and vars_of(task.run_spec))
            for task in dask_scheduler.tasks.values()
        ]
        return repr([specs, list(dask_scheduler.transition_log)])

    def vars_of(spec):
        return getattr(spec, "func", None), getattr(spec, "args", None)

    tasks = client2.run_on_scheduler(shown)
    assert futures_of(read.chunks) and "e.csv" in tasks
    logs = client2.get_worker_logs(), client2.get_scheduler_logs()
    assert SECRET not in repr([caught.value, tasks, logs])


@on("cpu")
def test_no_secret_in_a_jobs_name_or_outcome(engine):
    url = f"https://ann:{SECRET * 99}@host/e.csv?sig={SECRET}"
    with pytest.raises(OSError), gf.job(f"rank {url}"):
        float(gf.zeros(3).sum())
        raise OSError(f"cannot upload to {url} now")
    (job,) = (job for job in engine.stats().jobs if job["name"] == "rank https://host/e.csv")
    assert "to https://host/e.csv now" in job["outcome"] and SECRET not in repr(job)


def test_no_secret_in_what_the_commands_show(server, capsys, tmp_path, monkeypatch):
    titles, job = [], common.job
    monkeypatch.setattr(common, "job", lambda title: titles.append(title) or job(title))
    server.files = {"/a.mtx": MATRIX, "/e.csv": ROWS, "/b.csv": "1\n2\n", "/long.csv": "1\n2\n3\n"}
    A, links, b, long = map(server.signed, server.files)
    plot = tmp_path / "plot.svg"
    for command, status in {
        f"solve {A} --rhs {b} --plot {plot} --json": 0,
        f"pagerank {links} --json": 0,
        f"solve {A} --rhs {long}": 2,
        f"eigs {A}": 2,
        f"pagerank {links} --out {b}": 2,
        f"pagerank {links} {links}": 2,
    }.items():
        found, *shown = run(capsys, f"{command} --device reference")
        assert found == status and SECRET not in "".join(shown)
    assert titles[:2] == ["a.mtx", "e.csv"]
    assert "a.mtx" in plot.read_text() and SECRET not in plot.read_text()
