"""One contract for every transport."""

import os
import stat
import time
from pathlib import Path

import dask.config
import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.transports import shared
from gpuflow_workers.transports.base import Message
from tests.conftest import cpu_cluster, on, threaded_cluster
from tests.helpers import T, total

SIZES = (1, 8, 3_000_001, 5, 70_000)
"""Bytes. One is larger than any ring, and the odd ones leave later messages unaligned."""
TRANSPORTS = {
    "cpu": "solo",
    "cpu-2": "shared",
    "cpu-3": "shared",
    "cpu-comms": "comms",
    "cuda-comms": "comms",
    "cuda-nccl": "nccl",
    "cuda-nccl-3": "nccl",
}


def exchange_with_all(rank, replayed):
    """Returns, for each round, whether every message arrived whole and in its place."""
    (runtime, gang, transport), verdicts = rank, []
    runtime.streams.grow(2)
    device, stream = runtime.device, runtime.streams[1]

    def contents(sender, receiver, size, round_):
        return np.random.default_rng([sender, receiver, size, round_]).integers(
            256, size=size, dtype="u1"
        )

    # Nothing goes from the last rank to the first, and each rank also sends to itself.
    pairs = [
        (a, b)
        for a in range(gang.size)
        for b in range(gang.size)
        if a - b < gang.size - 1 or a == b
    ]
    outgoing = [
        (b, size, device.empty(size, "u1")) for a, b in pairs if a == gang.rank for size in SIZES
    ]
    incoming = [
        (a, size, device.empty(size + 1, "u1"))
        for a, b in pairs
        if b == gang.rank
        for size in SIZES
    ]
    sends, receives = (
        [Message(peer, device.address(array), size) for peer, size, array in side]
        for side in (outgoing, incoming)
    )

    def exchange():
        runtime.streams.follow(1, runtime.streams.record(0))
        transport.start(sends, receives, stream)
        transport.finish(stream)
        runtime.streams.follow(0, runtime.streams.record(1))

    exchange()
    graph = device.record(exchange) if replayed and transport.capturable else None
    for round_ in range(3):
        for peer, size, array in outgoing:
            array[:] = device.to_device(contents(gang.rank, peer, size, round_))
        for *_, array in incoming:
            array[:] = 7
        graph.launch(device.stream) if graph else exchange()
        transport.wait(runtime.streams.record(0))
        verdicts += [
            np.array_equal(
                device.to_host(array), np.append(contents(peer, gang.rank, size, round_), 7)
            )
            for peer, size, array in incoming
        ]
    return verdicts


@on(*TRANSPORTS)
@pytest.mark.parametrize("replayed", [False, True])
def test_messages_arrive_whole_and_in_order(engine, request, replayed):
    assert engine._backend.transport == TRANSPORTS[request.node.callspec.params["engine"]]
    verdicts = engine._backend.ask(exchange_with_all, replayed)
    assert len(verdicts) == engine.workers and all(own and all(own) for own in verdicts)


def pass_on_late_sevens(rank):
    runtime, gang, transport = rank
    device, streams = runtime.device, runtime.streams
    streams.grow(3)
    sent, received = (device.to_device(np.zeros(1000, "u1")) for _ in range(2))
    streams.follow(2, streams.record(0))
    if device.is_host:
        streams.submit(2, time.sleep, 0.05)
    else:
        streams[2].launch_host_func(time.sleep, 0.05)
    streams.submit(2, sent.fill, 7)
    streams.follow(1, streams.record(2))
    sends = [Message((gang.rank + 1) % gang.size, device.address(sent), 1000)]
    receives = [Message((gang.rank - 1) % gang.size, device.address(received), 1000)]
    transport.start(sends, receives, streams[1])
    transport.finish(streams[1])
    streams.follow(0, streams.record(1))
    transport.wait(streams.record(0))
    return set(device.to_host(received).tolist())


@on(*TRANSPORTS)
def test_a_message_follows_the_work_of_a_private_stream(engine):
    assert engine._backend.ask(pass_on_late_sevens) == [{7}] * engine.workers


def wait_for_a_peer_that_fails(rank):
    runtime, gang, transport = rank
    if gang.rank == 0:
        raise ZeroDivisionError("the sender failed")
    array = runtime.device.empty(8, "u1")
    transport.start([], [Message(0, runtime.device.address(array), 8)], runtime.streams[0])
    transport.finish(runtime.streams[0])
    transport.wait(runtime.streams.record(0))


@on(*list(TRANSPORTS)[1:])
def test_a_failed_peer_ends_the_wait_and_the_next_gang_starts_clean(engine):
    with pytest.raises(ZeroDivisionError):
        engine._backend.ask(wait_for_a_peer_that_fails)
    assert all(map(all, engine._backend.ask(exchange_with_all, False)))


def tell_each_other(rank):
    gang, lengths = rank.gang, [0, 900, 1000, 1100, 5000, 300_000] * 20
    for length in lengths:
        gang.gather(bytes(length))  # these may run ahead of the first rank
    told = (
        gang.all_to_all([(gang.rank, to, bytes(n)) for to in range(gang.size)]) for n in lengths
    )
    return [*told] == [[(of, gang.rank, bytes(n)) for of in range(gang.size)] for n in lengths]


@on("cpu-3")
def test_short_and_long_messages_keep_their_order(engine):
    assert engine._backend.ask(tell_each_other) == [True] * 3


def test_shared_memory_is_private_and_has_no_name_once_it_is_mapped(monkeypatch):
    seen, allocate = [], os.posix_fallocate

    def noting(descriptor, *rest):
        seen.append((Path(f"/proc/self/fd/{descriptor}").resolve(), os.fstat(descriptor).st_mode))
        allocate(descriptor, *rest)

    monkeypatch.setattr(shared.os, "posix_fallocate", noting)
    with (
        threaded_cluster(2) as client,
        gf.Engine(client, device="cpu") as engine,
    ):
        assert gf.linalg.cg(T(40), np.ones(40))[1] == 0
        assert {str(path.parent) for path, _ in seen} == {shared.SHARED_MEMORY}
        assert all(stat.S_IMODE(mode) == 0o600 and not path.exists() for path, mode in seen)
        assert total(engine, "bytes_staged") == 0 < total(engine, "graphs_replayed")


def test_a_transport_that_cannot_serve_is_refused(client2):
    with (
        dask.config.set({"gpuflow.transport": "nccl"}),
        pytest.raises(gf.Error, match="cpu device"),
    ):
        gf.Engine(client2, device="cpu")


def test_workers_with_several_threads_exchange_on_side_streams():
    """With one thread, as the other tests' workers have, every stream is the calling thread."""
    A, X = T(20_000), np.random.default_rng(0).random((2, 20_000))
    with cpu_cluster(2, threads_per_worker=2) as client, gf.Engine(client, device="cpu"):
        matrix, (x, y) = gf.csr(A), map(gf.sync_in, X)
        found = gf.sync_out(matrix @ (matrix @ x), matrix @ y + x.sum())
    np.testing.assert_allclose(found, [A @ (A @ X[0]), A @ X[1] + X[0].sum()], atol=1e-9)
