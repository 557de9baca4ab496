"""NCCL's failures, with a stand-in whose kernels wait until their communicator is aborted."""

import threading
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from gpuflow_workers.errors import Aborted, Unreachable
from gpuflow_workers.gang import Gang

pytest.importorskip("cupy", reason="install the nvrtc extra")

with warnings.catch_warnings(action="ignore"):  # NCCL itself may be absent
    from gpuflow_workers.transports import nccl

NEVER = SimpleNamespace(done=False)


class NcclError(RuntimeError):
    pass


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(nccl, "nccl", MagicMock(NcclError=NcclError))
    monkeypatch.setattr(nccl, "_TELLING_SECONDS", 0.01)
    monkeypatch.setattr(nccl, "os", SimpleNamespace(environ={}))
    return nccl.nccl


@pytest.fixture
def gpu():
    return MagicMock(active=nullcontext, address=lambda array: 0)


def test_a_peer_lost_during_the_warm_up_leaves_no_kernel_waiting(library, gpu):
    gang, freed = Gang(), threading.Event()

    def lose_the_peer():
        gang.inbox.abort(Aborted("a peer was lost"))
        freed.wait(30)

    gpu.new_stream().synchronize = lose_the_peer
    library.NcclCommunicator().abort = freed.set
    with pytest.raises(Aborted):
        nccl.Communicator(gpu, gang)
    assert freed.wait(30)


@pytest.mark.parametrize("site", [{}, {"NCCL_GRAPH_REGISTER": "1"}, {"NCCL_NVLS_ENABLE": "1"}])
def test_registered_buffers_and_nvlink_sharp_are_off_unless_the_site_asks(library, gpu, site):
    nccl.os.environ.update(site)
    nccl.Communicator(gpu, Gang())
    assert nccl.os.environ == {"NCCL_GRAPH_REGISTER": "0", "NCCL_NVLS_ENABLE": "0"} | site


@pytest.mark.parametrize("call", ["get_unique_id", "NcclCommunicator", "groupEnd"])
def test_a_failure_to_join_names_the_cure(library, gpu, call):
    library.get_unique_id.return_value = b"id"
    getattr(library, call).side_effect = NcclError("system error")
    with pytest.raises(Unreachable, match=r"system error.*NCCL_DEBUG"):
        nccl.Communicator(gpu, Gang())


def test_a_broken_link_between_living_workers_ends_the_wait(library, gpu):
    gang = Gang(timeout=30)
    transport = nccl.NCCLTransport(nccl.Communicator(gpu, gang), gang)
    library.NcclCommunicator().check_async_error.side_effect = NcclError("remote error")
    with pytest.raises(Unreachable, match=r"lost a link.*remote error"):
        transport.wait(NEVER)


def test_the_schedulers_reason_comes_before_a_broken_link(library, gpu, monkeypatch):
    monkeypatch.setattr(nccl, "_TELLING_SECONDS", 30)
    gang = Gang()
    transport = nccl.NCCLTransport(nccl.Communicator(gpu, gang), gang)
    library.NcclCommunicator().check_async_error.side_effect = NcclError("remote error")
    threading.Timer(0.05, gang.inbox.abort, [Aborted("a peer failed")]).start()
    with pytest.raises(Aborted, match="a peer failed"):
        transport.wait(NEVER)
