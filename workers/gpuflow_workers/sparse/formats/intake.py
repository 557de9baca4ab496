"""Brings rows to a device, and checks them there, where a pass over them takes next to no time."""

from functools import partial
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Source
from ...devices.base import Device
from ...parts.transfers import Transfers
from ...support.threaded import converted
from .base import DeviceCSR


def uploaded(rows: csr_array, transfers: Transfers) -> DeviceCSR:
    arrays = rows.indptr, converted(rows.indices, np.int32), rows.data
    indptr, indices, data = map(transfers.to_device, arrays)
    return DeviceCSR(indptr, indices, data, rows.shape[1])


def inspect(matrix: DeviceCSR, device: Device) -> Literal["canonical", "unsorted", "faulty"]:
    """Checks a matrix. It is faulty if an index is out of range, or a value is not finite.

    Columns may fall only where a row starts. So it counts the falls, less those at starts, and no
    thread has to walk along a row.
    """
    source, work = Source(), max(matrix.nnz, matrix.rows)
    findings = device.to_device(np.zeros(1 + device.blocks_for(work), np.int64))
    arrays = matrix.indptr, matrix.indices, matrix.data, findings
    indptr, indices, data, found = map(partial(device.argument, source), arrays)
    rows, columns, entries = map(source.integer, (matrix.rows, matrix.columns, matrix.nnz))
    is_finite = scalars.call(source, "isfinite", matrix.data.dtype, f"{data}[at]")
    add = scalars.function(source, "add", findings.dtype)
    source.write(f"""
        EACH_BLOCK {{
          int64 falls = 0, is_faulty = 0;
          EACH_ROW(int64, at, {entries}) {{
            is_faulty |= ({indices}[at] < 0) | ({indices}[at] >= {columns}) | !{is_finite};
            if (at) falls += {indices}[at] <= {indices}[at - 1];
          }}
          EACH_ROW(int, row, {rows}) {{
            const int64 at = {indptr}[row], stop = {indptr}[row + 1];
            const int ends_badly = row ? 0 : at || {indptr}[{rows}] != {entries};
            if (at > stop || stop > {entries} || ends_badly) is_faulty = 1;
            else if (0 < at && at < stop) falls -= {indices}[at] <= {indices}[at - 1];
          }}
          if (is_faulty) {found}[0] = 1;
          BLOCK_REDUCE(int64, falls, {add}, 0);
          if (THREAD == 0) {found}[1 + block] = falls;
        }}
    """)
    device.run(source, work)
    findings = device.to_host(findings)
    return "faulty" if findings[0] else "unsorted" if findings[1:].sum() else "canonical"
