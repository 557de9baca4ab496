"""An object store: s3fs, and moto's server on this machine."""

import gzip
import io
import os
import uuid

import fsspec
import pandas as pd
import pytest

import gpuflow as gf
from gpuflow.io.matrices import read_matrix
from tests.conftest import on
from tests.io.graphs import edges, through_engine

pytest.importorskip("s3fs")
boto3, moto_server = pytest.importorskip("boto3"), pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def endpoint():
    server = moto_server.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="module")
def writer(endpoint):
    """Another program's client, whose changes fsspec does not hear of."""
    keys = {"aws_access_key_id": "writer", "aws_secret_access_key": "dummy"}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


class Bucket:
    def __init__(self, writer):
        self.writer, self.name = writer, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        writer.create_bucket(Bucket=self.name)

    def put(self, objects):
        for key, body in objects.items():
            self.writer.put_object(Bucket=self.name, Key=key, Body=body)


@pytest.fixture
def bucket(writer, endpoint, monkeypatch):
    """Only this process has the settings, so the workers must get them from it."""
    settings = {"endpoint_url": endpoint, "key": "reader", "secret": "dummy"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    return Bucket(writer)


@on("cpu", "cpu-3")
def test_folders_and_globs_with_the_clients_settings(engine, bucket):
    markers = dict.fromkeys(["links", "links/", "links/in/", "links/in_$folder$", "links/_OK"], "")
    rows = "".join(f"{k},{k + 1}\n" for k in range(10, 20))
    bucket.put(markers | {"links/a.csv": rows, "links/in/b.csv.gz": gzip.compress(b"2,3\n")})
    bucket.put({"links-old/c.csv": "8,9\n"})
    first = {(k, k + 1) for k in range(10, 20)}
    for path in ("links/", "links/*", "links/**/*.csv*"):
        assert through_engine(f"{bucket.url}/{path}").keys() == first | {(2, 3)}
    assert through_engine(f"s3a://{bucket.name}/links/?.csv").keys() == first


@on("cpu", "cpu-3")
@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_each_read_sees_what_is_there_now(engine, bucket, cache):
    bucket.put({"links/a.csv": "1,2\n"})
    assert through_engine(f"{cache}{bucket.url}/links").keys() == {(1, 2)}
    bucket.put({"links/a.csv": "3,4\n5,6\n", "links/b.csv": "7,8\n"})
    assert through_engine(f"{cache}{bucket.url}/links").keys() == {(3, 4), (5, 6), (7, 8)}


@pytest.mark.parametrize("cache", ["", "simplecache::", "filecache::", "blockcache::"])
def test_a_matrix_is_read_anew(bucket, cache, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "simplecache", {"cache_storage": str(tmp_path)})
    for value in (5, 123):
        bucket.put({"a.mtx": f"%%MatrixMarket matrix array real general\n1 1\n{value}\n"})
        fsspec.filesystem("s3").ls(bucket.name)
        assert read_matrix(f"{cache}{bucket.url}/a.mtx")[0, 0] == value


def test_parquet_data_sets(bucket, refusal):
    part = io.BytesIO()
    pd.DataFrame({"v": [5, 6]}).to_parquet(part)
    bucket.put({"table/u=1/p.parquet": part.getvalue()})
    assert edges(f"{bucket.url}/table", source="u", target="v").keys() == {(1, 5), (1, 6)}
    bucket.put({"table/_delta_log/0.json": "{}"})
    assert "Delta" in refusal(edges, f"{bucket.url}/table")


def test_what_is_not_there(bucket, refusal):
    assert "no such file" in refusal(edges, f"{bucket.url}/a.csv")
    assert "no files" in refusal(edges, f"{bucket.url}/links/*.csv")
    assert "cannot be opened" in refusal(edges, f"{bucket.url}-absent/a.csv")


@on("cpu", "cpu-3")
def test_missing_credentials_say_where_they_go(engine, bucket, endpoint, monkeypatch, refusal):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    for read in (gf.read_edges, gf.csr):
        assert "put credentials in fsspec's settings" in refusal(read, f"{bucket.url}/a")


@pytest.mark.parametrize("secret", ["hunter2", "hunter2/hunter2+"])
def test_keys_in_the_url_are_refused_and_not_shown(bucket, secret):
    with pytest.raises(gf.InputError, match=r"fsspec's settings|percent-encode") as caught:
        edges(f"s3://reader:{secret}@{bucket.name}/a.csv")
    assert "hunter2" not in str(caught.value)
