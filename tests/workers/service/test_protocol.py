"""A parcel arrives as it left, whether it is small or large."""

import asyncio

import numpy as np
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import dumps, loads

from gpuflow_workers.service.protocol import opened, parcel


@pytest.mark.parametrize("rows", [0, 3, 50_000])
@pytest.mark.parametrize(
    "protocol", [0, 4, 5], ids=["in one process", "by the scheduler", "direct"]
)
def test_its_arrays_keep_their_values_and_can_be_written(rows, protocol):
    x = np.arange(4.0 * rows).reshape(rows, 4)
    arrays = [x, x.T, x[::2], np.array(1j)]
    message = {"request": parcel((arrays, lambda: rows))}
    if protocol:
        message = loads(list(map(bytes, dumps(message, context={"pickle-protocol": protocol}))))
    came, function = opened(message["request"])
    assert function() == rows
    for got, wanted in zip(came, arrays, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert got.flags.writeable and got.flags.aligned


class Counted:
    times = 0

    def __reduce__(self):
        Counted.times += 1
        return Counted, ()


@pytest.mark.parametrize("rows", [3, 50_000])
def test_it_is_pickled_once_and_its_arrays_arrive_aligned(rows):
    x, before, came = np.arange(float(rows)), Counted.times, []

    async def receive(comm):
        came.extend([opened((await comm.read())["request"]) for _ in range(8)])
        await comm.close()

    async def send():
        async with listen("tcp://127.0.0.1:0", receive) as listener:
            comm = await connect(listener.contact_address)
            for padding in range(8):
                await comm.write({"request": parcel((x, Counted())), "padding": "-" * padding})
            with pytest.raises(CommClosedError):
                await comm.read()

    asyncio.run(send())
    assert Counted.times - before == len(came) == 8
    assert all(got.flags.aligned and np.array_equal(got, x) for got, _ in came)
