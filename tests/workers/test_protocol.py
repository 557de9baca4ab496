"""A parcel arrives as it left, whether it is small or large."""

import numpy as np
import pytest
from distributed.protocol import dumps, loads

from gpuflow_workers.service.protocol import opened, parcel


@pytest.mark.parametrize("rows", [0, 3, 50_000])
@pytest.mark.parametrize("is_sent", [False, True], ids=["in one process", "over a comm"])
def test_its_arrays_keep_their_values_and_can_be_written(rows, is_sent):
    x = np.arange(4.0 * rows).reshape(rows, 4)
    arrays = [x, x.T, x[::2], np.array(1j)]
    message = {"request": parcel((arrays, lambda: rows))}
    if is_sent:
        message = loads([bytes(frame) for frame in dumps(message)])
    came, function = opened(message["request"])
    assert function() == rows
    for got, wanted in zip(came, arrays, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert got.flags.writeable
