"""A kernel's loop that never ends can be stopped, and what ran it goes on working."""

import os
import select
import signal
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.language.analysis import with_types
from gpuflow_workers.language.proofs import prove
from gpuflow_workers.language.types import ROW
from gpuflow_workers.support import interrupts
from tests.conftest import on
from tests.engine.harm import eventually
from tests.helpers import on_host
from tests.workers.language.running import (
    assert_as_python,
    compile_as_cuda,
    given,
    kernel_of,
    type_of,
)

# A signal cannot end a test that is stuck in a kernel.
pytestmark = pytest.mark.timeout(120, method="thread")
ROWS = 10_000
ENDING, ENDLESS = np.full(ROWS, 6), np.zeros(ROWS, int)
STEPS = [8] * ROWS


@gf.kernel
def collatz(v):
    """It never ends for 0."""
    count = np.int64(0)
    while v != 1:
        v = 3 * v + 1 if v & 1 else v >> 1
        count += 1
    return count


@gf.kernel
def count_steps(i, starts, out):
    out[i] = collatz(starts[i])


@gf.kernel
def count_unit(unit):
    unit.v = collatz(unit.v)
    return False


def launched(starts):
    return gf.launch(count_steps, gf.sync_in(starts), out=gf.zeros(ROWS, int))


def replayed(starts):
    starts = gf.sync_in(starts)
    step = lambda out: gf.launch(count_steps, starts + out % 8, out=out)  # noqa: E731
    return gf.loop(step, gf.zeros(ROWS, int), steps=20)


def queued(starts):
    return gf.run_units(count_unit, {"v": starts})["v"]


@contextmanager
def soon(action):
    """The kernels are compiled already, so by then one is usually running."""
    timer = threading.Timer(0.2, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
@pytest.mark.parametrize("program", [launched, replayed, queued])
def test_ctrl_c_and_cancel_stop_a_sync_point(engine, program):
    assert program(ENDING).compute().tolist() == STEPS
    endless = program(ENDLESS)
    with pytest.raises(KeyboardInterrupt), soon(ctrl_c):
        endless.compute()
    future = gf.sync_out(endless, wait=False)
    with pytest.raises(TimeoutError):
        future.result(0.2)
    assert future.cancel()
    assert program(ENDING).compute().tolist() == STEPS


@on("cpu", "cpu-2")
def test_an_error_in_one_call_stops_the_endless_ones(engine):
    kernel = kernel_of("i, a, out", "while a[i] == 0:", "    out[i] += 1", "out[i] = 1 // int(i)")
    first_fails = np.arange(ROWS) == 0
    with pytest.raises(ZeroDivisionError):
        gf.launch(kernel, first_fails, out=gf.zeros(ROWS)).compute()
    assert launched(ENDING).compute().tolist() == STEPS


@on("cpu")
def test_nothing_uses_what_a_stopped_kernel_left(engine):
    @gf.kernel(checked=False)
    def pick(i, table, places, out):
        out[i] = table[places[i]]

    def program(starts):
        places = gf.launch(count_steps, starts, out=np.full(ROWS, 2**44))
        picked = gf.launch(pick, np.arange(9), places, out=gf.zeros(ROWS, int))
        return gf.on_host(lambda x: seen.append(x.tolist()) or x, picked, like=picked).compute()

    seen = []
    program(ENDING)
    with pytest.raises(KeyboardInterrupt), soon(ctrl_c):
        program(ENDLESS)
    assert seen == [STEPS]


def test_ctrl_c_stops_a_merger_and_a_queue(device, xp):
    starts, out, merger = xp.asarray(ENDLESS.copy()), xp.zeros((2, ROWS), int), gf.KernelMerger()
    for row in out:
        merger.add(count_steps.over(ROWS, starts, row))
    merger.setup()
    with pytest.raises(KeyboardInterrupt), soon(ctrl_c):
        merger.compute()
    starts[:] = 6
    merger.compute()
    assert on_host(out).tolist() == [STEPS, STEPS]

    queue = gf.OrderedQueue(count_unit, device=device)
    assert queue.consume({"v": ENDING})["v"].tolist() == STEPS
    with pytest.raises(KeyboardInterrupt), soon(ctrl_c):
        queue.consume({"v": ENDLESS})
    assert queue.consume({"v": ENDING})["v"].tolist() == STEPS


@pytest.mark.parametrize(
    "loops",
    [
        ["while True:"],
        ["for k in range(2**62):"],
        ["for k in range(2**62, -(2**62), -3):"],
        ["for j in range(1000):", " for k in range(10**6):"],
        [f"{' ' * depth}for k{depth} in range(999):" for depth in range(6)],
    ],
)
def test_ctrl_c_stops_every_kind_of_long_loop(loops):
    kernel = kernel_of("i, a", *loops, "        a[i] = math.cos(a[i])")
    merger = gf.KernelMerger()
    merger.add(gf.kernel(kernel, checked=False).over(10**6, np.zeros(10**6)))
    merger.setup()
    with pytest.raises(KeyboardInterrupt), soon(ctrl_c):
        merger.compute()


@on("cpu")
def test_polls_compile_as_cuda(engine, tmp_path):
    kernel = kernel_of("i, a", "for k in range(a[i]):", "  while a[i] > k:", "    a[i] -= 1")
    merger = gf.KernelMerger()
    for _ in range(2):
        merger.add(kernel.over(3, np.ones(3, int)))
    merger.setup()
    gf.sync_out(launched(ENDING), queued(ENDING))
    codes = [*engine._backend._runtime.device._functions, merger._ready().routine.code]
    polling = [code for code in codes if "must_stop" in "".join(code.helpers)]
    assert len(polling) == 3
    for code in polling:
        compile_as_cuda(code, tmp_path)


def test_a_programs_own_handler_and_wakeup_socket_still_hear_of_ctrl_c():
    merger, handled = gf.KernelMerger(), []
    merger.add(count_steps.over(ROWS, ENDLESS, np.zeros(ROWS, int)))
    merger.setup()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = interrupts.listener()

    def ctrl_c_twice():
        eventually(lambda: listener.callbacks, "the kernel has not begun")
        ctrl_c()
        select.select([reader], [], [])  # two signals that are pending at once count as one
        ctrl_c()

    handler = signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    wakeup = signal.set_wakeup_fd(writer.fileno())
    with reader, writer:
        try:
            with pytest.raises(gf.Error, match=r"stopped in a loop\n.*:\d+"), soon(ctrl_c_twice):
                merger.compute()
        finally:
            signal.signal(signal.SIGINT, handler)
            restored = signal.set_wakeup_fd(wakeup)
        assert handled and restored == writer.fileno()
        assert list(reader.recv(9)) == [signal.SIGINT] * 2


def test_loops_that_poll_take_the_same_turns_as_python():
    """Its body is so long that a strip is a few hundred turns."""
    body = [
        "    if k % 7 == 0:",
        "        continue",
        "    if k % 5000 == 4321:",
        "        break",
        "    out[i] = out[i] * 31 + k % 1000",
        "    if out[i] == 1:",
        "        for j in range(1000):",
        "            out[i] ^= j",
    ]
    top = np.iinfo(np.int64).max
    ends = np.array([[0, 0], [5, 3000], [3000, 5], [0, 9000], [top - 900, top], [900 - top, -top]])
    calls = [
        (
            kernel_of("i, a, out", f"for k in range(a[i, 0], a[i, 1], {step}):", *body),
            len(ends),
            ends,
            np.zeros(len(ends), int),
        )
        for step in (1, -1, 3, -2)
    ]
    assert_as_python("cpu", calls)


@pytest.mark.parametrize(
    ("loops", "polls"),
    [
        (["for k in range(len(a)):"], 0),
        (["for k in range(n, 0, -1):"], 0),
        (["for k in range(0, n * n, 10):"], 0),
        (["for k in range(min(16, a[i])):"], 0),
        (["for k in range(a[i]):"], 1),
        (["for j in range(n):", " for k in range(n):"], 1),
        (["for j in range(n):", " while a[i] < 5:"], 1),
    ],
)
def test_only_loops_that_may_be_long_poll(loops, polls):
    kernel, arguments = kernel_of("i, a, n", *loops, "  a[i] += 1"), (np.zeros(9, int), 100)
    typed = with_types(kernel._ir, (ROW, *map(type_of, arguments)))
    assert len(prove(typed, given(9, *arguments)).polls) == polls
