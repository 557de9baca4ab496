"""Units as Python objects and as records, and their random numbers."""

import numpy as np
import pytest
from scipy import stats

import gpuflow as gf
from gpuflow_workers.codegen.ctext.dialects import render_cuda
from gpuflow_workers.language.analysis import with_types
from gpuflow_workers.language.emit import array_value, define, record_type
from gpuflow_workers.language.faults import FAULT_WORDS
from gpuflow_workers.language.proofs import ArgumentFacts, prove
from gpuflow_workers.language.types import INT, ArrayOf, Record, Scalar
from tests.workers.language.running import Batch, on_devices

BAND = 31
SEED = -12345
ROW = ArrayOf(np.dtype("i4"), 1)
FIELDS = {"v": "f4", "runs": "u1", "_seed": "i8", "_draws": "i8"}
RECORD = Record(
    (*((n, Scalar(np.dtype(d))) for n, d in FIELDS.items()), ("id", INT), ("band", ROW))
)


@gf.kernel
def relax(band, gain):
    left = np.int32(0)
    for j in range(BAND):
        band[j] = left = max(band[j] + gain, left - 2, band[j + 1] if j + 1 < BAND else 0)
    return left


@gf.kernel
def step(unit):
    unit.runs += 1
    for _ in range(40):
        unit.v += relax(unit.band, np.int32(unit.random() * 4) - 1) * unit.random() / 1000
    if unit.v < unit.id:
        return True


def run_to_the_end(kind, units):
    batch, typed = Batch(kind), with_types(step._ir, (RECORD,))
    source, out = batch.source, np.zeros((units, 2))
    offset, name = batch.place(out), define(source, typed, prove(typed, ArgumentFacts()).checks)
    fault = f"(int64 *)({batch.base} + {batch.place(np.zeros(FAULT_WORDS))})"
    batch.calls.append([(offset, out)])
    band = array_value(source, ROW, "band", [str(BAND)], ["1"])
    source.write(f"""
        EACH_BLOCK {{ EACH_ROW(int, row, {units}) {{
          int32 band[{BAND}] = {{0}};
          {record_type(source, RECORD)} unit = {{0, 0, {SEED}, 0, row, {band}}};
          while ({name}({fault}, &unit)) {{}}
          float64 *out = (float64 *)({batch.base} + {offset}) + 2 * row;
          out[0] = unit.f0, out[1] = unit.f1;
        }} }}""")
    return batch


@on_devices
def test_a_record_does_what_a_unit_does(kind):
    fields = {"v": np.zeros(6, "f4"), "runs": np.zeros(6, "u1")}
    for row in range(6):
        unit = gf.Unit(fields, row, scratch={"band": (BAND, "i4")}, seed=SEED)
        while step(unit):
            pass
    [[out]] = run_to_the_end(kind, 6).run()
    assert out.T.tolist() == [fields["v"].tolist(), fields["runs"].tolist()]
    assert fields["runs"].max() > 1


def test_a_band_stays_in_registers():
    nvrtc = pytest.importorskip("cupy", reason="install the nvrtc extra").cuda.nvrtc
    text = render_cuda(run_to_the_end("cpu", 6).code)
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    nvrtc.compileProgram(program, ["--std=c++17", "--gpu-architecture=compute_90"])
    ptx = nvrtc.getPTX(program)
    nvrtc.destroyProgram(program)
    assert b".local" not in ptx and b"call" not in ptx


def test_a_unit_writes_through():
    fields = {"v": np.arange(3, dtype="i2"), "w": np.zeros((3, 2))}
    unit = gf.Unit(fields, 1)
    unit.v += 2.9
    unit.w[-1] = unit.id
    assert fields["v"].tolist() == [0, 3, 2] and fields["w"].tolist() == [[0, 0], [0, 1], [0, 0]]
    for name in ("id", "other"):
        with pytest.raises(AttributeError, match=name):
            setattr(unit, name, 0)
    with pytest.raises(gf.InputError, match="cannot be called 'random'"):
        gf.Unit({"random": np.zeros(1)}, 0)
    with pytest.raises(gf.InputError, match="both a field and scratch"):
        gf.Unit(fields, 0, scratch={"v": (1, "f8")})


def test_streams_are_uniform_and_independent():
    units = [[gf.Unit({}, row, seed=seed) for row in range(20)] for seed in range(20)]
    draws = np.array([[[unit.random() for _ in range(20)] for unit in row] for row in units])
    assert len(np.unique(draws)) == draws.size and 0 <= draws.min() < draws.max() < 1
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    for axis in range(3):
        steps = np.diff(draws, axis=axis) % 1
        assert stats.kstest(steps.ravel(), "uniform").pvalue > 0.001
