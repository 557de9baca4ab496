"""NCCL's failures, with a stand-in for its library."""

import os
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from gpuflow_workers.contract.errors import Aborted, Unreachable
from gpuflow_workers.transports import nccl, nccl_ffi
from gpuflow_workers.transports.gang import Gang

NEVER = SimpleNamespace(done=False)
SUCCESS, SYSTEM_ERROR, REMOTE_ERROR, IN_PROGRESS = 0, 2, 6, 7


@pytest.fixture
def library(monkeypatch):
    """Its `state` is the communicator's."""

    def start(comm, size, identity, rank, config):
        assert not config._obj.blocking
        comm.value = 1
        return library.ncclCommInitRankConfig.return_value

    def tell_state(comm, state):
        state._obj.value = library.state()
        return SUCCESS

    library = MagicMock()
    for call in ("ncclGetUniqueId", "ncclGroupStart", "ncclSend", "ncclRecv", "state"):
        getattr(library, call).return_value = SUCCESS
    library.ncclCommInitRankConfig = MagicMock(side_effect=start, return_value=IN_PROGRESS)
    library.ncclGroupEnd.return_value = IN_PROGRESS
    library.ncclCommGetAsyncError = tell_state
    library.ncclGetErrorString = {SYSTEM_ERROR: b"system error", REMOTE_ERROR: b"remote error"}.get
    library.aborted = threading.Event()
    library.ncclCommAbort = lambda comm: library.aborted.set()
    monkeypatch.setattr(nccl_ffi, "_library", lambda: library)
    monkeypatch.setattr(nccl, "_TELLING_SECONDS", 0.01)
    monkeypatch.setattr(nccl, "os", SimpleNamespace(environ={}, sched_yield=os.sched_yield))
    return library


@pytest.fixture
def gpu():
    return MagicMock(active=nullcontext, address=lambda array: 0)


@pytest.mark.parametrize("phase", ["start", "first message", "first kernel"])
def test_a_peer_lost_while_nccl_connects_leaves_nothing_waiting(library, gpu, phase):
    gang, earlier = Gang(), set(threading.enumerate())

    def wait_for_the_lost_peer():
        if phase != "start" and not library.ncclGroupEnd.called:
            return SUCCESS
        gang.inbox.abort(Aborted("a peer was lost"))
        return SUCCESS if phase == "first kernel" else IN_PROGRESS

    library.state = wait_for_the_lost_peer
    gpu.new_stream().done = False
    with pytest.raises(Aborted):
        nccl.NCCLCommunicator(gpu, gang)
    assert library.aborted.wait(30)
    for thread in set(threading.enumerate()) - earlier:
        thread.join(30)
        assert not thread.is_alive()


def test_an_exchange_returns_only_when_its_kernel_is_on_the_stream(library, gpu):
    communicator = nccl.NCCLCommunicator(gpu, Gang())
    library.state = MagicMock(side_effect=[IN_PROGRESS, IN_PROGRESS, SUCCESS])
    communicator.exchange([], [], gpu.new_stream())
    assert library.state.call_count == 3


@pytest.mark.parametrize("site", [{}, {"NCCL_GRAPH_REGISTER": "1"}, {"NCCL_NVLS_ENABLE": "1"}])
def test_registered_buffers_and_nvlink_sharp_are_off_unless_the_site_asks(library, gpu, site):
    nccl.os.environ.update(site)
    nccl.NCCLCommunicator(gpu, Gang())
    assert nccl.os.environ == {"NCCL_GRAPH_REGISTER": "0", "NCCL_NVLS_ENABLE": "0"} | site


@pytest.mark.parametrize(
    "call", ["ncclGetUniqueId", "ncclCommInitRankConfig", "state", "ncclSend", "ncclGroupEnd"]
)
def test_a_failure_to_join_names_the_cure_and_frees_what_was_made(library, gpu, call):
    getattr(library, call).return_value = SYSTEM_ERROR
    with pytest.raises(Unreachable, match=r"system error.*NCCL_DEBUG"):
        nccl.NCCLCommunicator(gpu, Gang())
    assert call == "ncclGetUniqueId" or library.aborted.wait(30)


def test_a_broken_link_between_living_workers_ends_the_wait(library, gpu):
    gang = Gang(timeout=30)
    transport = nccl.NCCLTransport(nccl.NCCLCommunicator(gpu, gang), gang)
    library.state.return_value = REMOTE_ERROR
    with pytest.raises(Unreachable, match=r"lost a link.*remote error"):
        transport.wait(NEVER)


def test_the_schedulers_reason_comes_before_a_broken_link(library, gpu, monkeypatch):
    monkeypatch.setattr(nccl, "_TELLING_SECONDS", 30)
    gang = Gang()
    transport = nccl.NCCLTransport(nccl.NCCLCommunicator(gpu, gang), gang)
    library.state.return_value = REMOTE_ERROR
    threading.Timer(0.05, gang.inbox.abort, [Aborted("a peer failed")]).start()
    with pytest.raises(Aborted, match="a peer failed"):
        transport.wait(NEVER)
