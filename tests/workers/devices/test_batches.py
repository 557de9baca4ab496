"""Kernels that are compiled together do what each would do alone."""

import ctypes

import dask.config

from gpuflow_workers.codegen.ctext.dialects import render_c
from gpuflow_workers.codegen.ctext.source import Code
from gpuflow_workers.contract.metrics import Metrics
from gpuflow_workers.devices import compilers
from gpuflow_workers.devices.batches import batches
from gpuflow_workers.devices.cpu import CPUDevice


def code(value, *helpers):
    return Code((("int64 *", "out"),), helpers, f"  *out = {value};")


def test_kernels_that_define_the_same_names_stay_apart(tmp_path, monkeypatch):
    pair = "typedef struct { %s a, b; } Pair;"
    codes = [
        code("size()", pair % "int8", "FUNCTION int size() { return sizeof(Pair); }"),
        code("size()", pair % "int32", "FUNCTION int size() {\n  return sizeof(Pair) + 1;\n}"),
        code("size()", "#define size() 5"),
        code("size", "static int size = 7;"),
    ]
    assert [len(batch) for batch in batches([*map(render_c, codes)], 1).values()] == [1, 1, 2]
    monkeypatch.setattr(compilers, "CPU_COUNT", 1)
    device, out, results = CPUDevice(Metrics(), 1), ctypes.c_int64(), []
    with dask.config.set({"gpuflow.cache-directory": tmp_path}):
        device.load(codes)
    for each in codes:
        device._functions[each]((ctypes.c_int64 * 5)(1, 1, 0, 0, ctypes.addressof(out)), 0, 1)
        results.append(out.value)
    assert results == [2, 9, 5, 7]


def test_the_cores_get_equal_shares():
    texts = [render_c(code(number)) for number in range(20)]
    assert [len(batch) for batch in batches(texts, 2).values()] == [5] * 4
    assert [len(batch) for batch in batches(texts, 32).values()] == [1] * 20
