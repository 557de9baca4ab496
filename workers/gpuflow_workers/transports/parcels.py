"""Carries objects between the ranks' hosts. The memory of their arrays goes by the transport."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..devices.base import Device
from .base import Message, Transport
from .gang import Gang

_AT_ONCE = 1 << 23
"""A turn's most bytes to or from a peer. They pass through the device, outside its budget."""


def exchange_objects(
    device: Device, gang: Gang, transport: Transport, outgoing: Mapping[int, Any]
) -> dict[int, Any]:
    """Takes objects by their receivers, and returns those that came, by their senders.

    All ranks must call it.
    """
    headers: list[Any] = [None] * gang.size
    sent: dict[int, list[np.ndarray]] = {}
    for peer in outgoing.keys() - {gang.rank}:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(outgoing[peer], 5, buffer_callback=buffers.append)
        sent[peer] = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        headers[peer] = pickled, list(map(len, sent[peer]))
    came = {peer: header for peer, header in enumerate(gang.all_to_all(headers)) if header}
    received = {peer: [np.empty(n, np.uint8) for n in sizes] for peer, (_, sizes) in came.items()}
    leaving, arriving = _in_turns(sent), _in_turns(received)
    for turn in range(max(len(leaving), len(arriving))):
        _carry(device, gang, transport, leaving.get(turn, {}), arriving.get(turn, {}))
    objects = {peer: pickle.loads(came[peer][0], buffers=received[peer]) for peer in came}
    return objects | ({gang.rank: outgoing[gang.rank]} if gang.rank in outgoing else {})


def _in_turns(buffers: dict[int, list[np.ndarray]]) -> dict[int, dict[int, np.ndarray]]:
    """The pieces of the buffers, by turn and by peer. Sender and receiver cut them alike."""
    turns: dict[int, dict[int, np.ndarray]] = {}
    for peer, own in buffers.items():
        runs = (whole[at : at + _AT_ONCE] for whole in own for at in range(0, len(whole), _AT_ONCE))
        for turn, run in enumerate(runs):
            turns.setdefault(turn, {})[peer] = run
    return turns


def _carry(
    device: Device,
    gang: Gang,
    transport: Transport,
    sent: dict[int, np.ndarray],
    received: dict[int, np.ndarray],
) -> None:
    sources = {peer: device.to_device(run) for peer, run in sent.items()}
    targets = {
        peer: run if device.is_host else device.empty(len(run), np.uint8)
        for peer, run in received.items()
    }
    sends, receives = (
        [Message(peer, device.address(run), run.nbytes) for peer, run in side.items()]
        for side in (sources, targets)
    )
    transport.start(sends, receives, device.stream)
    transport.finish(device.stream)
    transport.wait(device.mark(device.stream))
    gang.inbox.raise_if_aborted()
    for peer, run in received.items() if not device.is_host else ():
        run[:] = device.to_host(targets[peer])
