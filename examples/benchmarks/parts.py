"""The merger, the queue and the sync points on a GPU, each beside its baselines.

python examples/benchmarks/parts.py [merger collatz alignment sync feed] [--scale 1]

Times are of whole calls as Python sees them, and the contenders take turns.

The queue's data starts and ends on the GPU. The alignments are those of examples/alignment.py, for
a million simulated reads of 40 to 2,000 bases on a random genome of 4 million. The hand-written
kernel has its best block size. It does not check its indices, while the queue does.

The sync points copy from ordinary memory, and into new memory.

In `feed`, each frame is smoothed in some passes and summed. The transfer is `StreamPool.copy`
alone, with its best number of stripes. The compute time is that of the same loop on a frame that is
already on the GPU.
"""

import sys
from functools import partial
from pathlib import Path

import cupy
import cupyx
import numpy as np
from measure import option_parser, print_rows, race

import gpuflow as gf

sys.path.append(str(Path(__file__).parents[1]))
import alignment as example

REPEATS = 7


def timed(contenders):
    """Each one's median milliseconds."""
    return race(contenders, REPEATS, cupy.cuda.Device().synchronize)[0]


def report(title, times, ours, unit="ms", per_ms=1):
    print_rows(
        {title: who, unit: f"{per_ms * t:,.2f}", f"over {ours}": f"{t / times[ours]:.2f}"}
        for who, t in times.items()
    )


def require_equal(who, actual, expected):
    if not bool((actual == expected).all()):
        raise SystemExit(f"{who} has the wrong answer")


def captured(stream, launch):
    launch()
    stream.begin_capture()
    launch()
    return stream.end_capture()


def polynomial(k):
    @gf.kernel
    def member(i, y, x):
        y[i] = (x[i] + k) * x[i] - 1 / (k + 1)

    return member


def merger(scale, size=1000, launches=200):
    count = round(256 * scale)
    x, y = cupy.random.default_rng(0).random((count, size)), cupy.empty((count, size))
    expected = cupy.stack([(x[k] + k) * x[k] - 1 / (k + 1) for k in range(count)])
    members = [polynomial(k).over(size, y[k], x[k]) for k in range(count)]
    merged, apart = gf.KernelMerger(), [gf.KernelMerger() for _ in members]
    for member, alone in zip(members, apart, strict=True):
        merged.add(member)
        alone.add(member)

    def one_by_one():
        for alone in apart:
            alone.compute()

    def on_branches():
        """Forked over streams, so that the graph may run them side by side."""
        forked = stream.record()
        for number, branch in enumerate(branches):
            branch.wait_event(forked)
            with branch:
                for alone in apart[number :: len(branches)]:
                    alone.compute()
            stream.wait_event(branch.record())

    with cupy.cuda.Stream(non_blocking=True) as stream:
        branches = gf.StreamPool(16)
        contenders = {
            "separate launches": one_by_one,
            "a graph of separate launches": captured(stream, one_by_one).launch,
            "the same on 16 branches": captured(stream, on_branches).launch,
            "merged": merged.compute,
            "merged, in a graph": captured(stream, merged.compute).launch,
        }
        for who, launch in contenders.items():
            y.fill(np.nan)
            launch()
            require_equal(who, y, expected)
        many = {w: lambda f=f: [f() for _ in range(launches)] for w, f in contenders.items()}
        report(f"{count} kernels of {size:,}", timed(many), "merged", "µs", 1e3 / launches)


@gf.kernel
def collatz_step(unit):
    if unit.v == 1:
        return False
    unit.v = 3 * unit.v + 1 if unit.v & 1 else unit.v >> 1
    unit.count += 1
    return True


_ADVANCE = cupy.ElementwiseKernel("int64 v", "int64 w", "w = v & 1 ? 3 * v + 1 : v >> 1")
_TO_THE_END = cupy.ElementwiseKernel(
    "int64 start",
    "int32 count",
    "int n = 0; for (long long v = start; v != 1; n++) v = v & 1 ? 3 * v + 1 : v >> 1; count = n;",
)


def mask_and_compact(v):
    counts, ids, steps = cupy.zeros(len(v), np.int32), cupy.arange(len(v), dtype=np.int32), 0
    while len(v):
        going = cupy.flatnonzero(v != 1)
        v, ids, steps = _ADVANCE(v[going]), ids[going], steps + 1
        counts[ids] = steps
    return counts


def collatz(scale):
    size = round(2**22 * scale)
    v = cupy.arange(1, size + 1)
    units, queue = {"v": v, "count": cupy.zeros(size, np.int32)}, gf.OrderedQueue(collatz_step)
    contenders = {
        "CuPy, mask and compact": lambda: mask_and_compact(v),
        "CUDA, a thread a number": lambda: _TO_THE_END(v),
        "the queue": lambda: queue.consume(units)["count"],
    }
    for who, run in contenders.items():
        require_equal(who, run(), _TO_THE_END(v))
    report(f"Collatz counts of {size:,}", timed(contenders), "the queue")
    print(queue.stats)


_ALIGN = """
typedef unsigned long long word;
__device__ word sixteen(const word *__restrict__ words, long long first) {
  const int shift = (first & 15) * 4;
  return words[first >> 4] >> shift | words[(first >> 4) + 1] << 1 << (63 - shift);
}
extern "C" __global__ void align(int count, const long long *starts, const int *lengths,
    const long long *places, const word *reads, const word *genome, int *scores) {
  const int unit = blockIdx.x * blockDim.x + threadIdx.x;
  if (unit >= count) return;
  const long long start = starts[unit], place = places[unit];
  const int length = lengths[unit];
  int band[BAND] = {}, best, row = 0;
  do {
    for (const int stop = min(row + WINDOW, length); row < stop;) {
      word bases = sixteen(reads, start + row), under = sixteen(genome, place + row);
      word coming = sixteen(genome, place + row + 16);
      for (const int end = min(row + 16, stop); row < end; row++) {
        const word hits = under & (bases & 15) * 0x1111111111111111ULL;
        #pragma unroll
        for (int j = 0; j < BAND; j++) {
          int score = band[j] + (hits >> 4 * j & 15 ? MATCH : MISMATCH);
          if (j > 0) score = max(score, band[j - 1] + GAP);
          if (j < BAND - 1) score = max(score, band[j + 1] + GAP);
          band[j] = score;
        }
        bases >>= 4, under = under >> 4 | coming << 60, coming >>= 4;
      }
    }
    best = band[0];
    for (int j = 1; j < BAND; j++) best = max(best, band[j]);
  } while (row < length && best > row / 2 - SLACK);
  scores[unit] = best;
}
"""


def alignment_problem(size, count):
    genome, reads, lengths = example.both_strands(*example.simulate(size, count))
    units, _ = example.find_candidates(genome, reads, lengths)
    units = {name: cupy.asarray(array) for name, array in units.items()}
    return units, *(cupy.asarray(example.packed(bases)) for bases in (reads, genome))


def thread_a_unit(units, reads, genome, threads):
    names = "BAND", "WINDOW", "MATCH", "MISMATCH", "GAP", "SLACK"
    constants = tuple(f"-D{name}=({getattr(example, name)})" for name in names)
    kernel, scores = cupy.RawKernel(_ALIGN, "align", constants), cupy.empty_like(units["score"])
    given = (units[name] for name in ("start", "length", "place"))
    arguments = np.int32(len(scores)), *given, reads, genome, scores

    def run():
        kernel((-(-len(scores) // threads),), (threads,), arguments)
        return scores

    return run


def alignment(scale):
    problem = alignment_problem(round(4e6 * scale), round(1e6 * scale))
    units, reads, genome = problem
    by_block = timed({n: thread_a_unit(*problem, n) for n in (32, 64, 128, 256)})
    queue = gf.OrderedQueue(example.extend, scratch=example.SCRATCH)
    whole = gf.OrderedQueue(
        example.extend, capacity=len(units["score"]), steps_per_round=10**6, scratch=example.SCRATCH
    )
    contenders = {
        "CUDA, a thread a unit": thread_a_unit(*problem, min(by_block, key=by_block.get)),
        "our step, a thread a unit": lambda: whole.consume(units, reads, genome)["score"],
        "the queue": lambda: queue.consume(units, reads, genome)["score"],
    }
    expected = contenders["CUDA, a thread a unit"]().copy()
    for who, run in contenders.items():
        require_equal(who, run(), expected)
    report(f"{len(expected):,} alignments", timed(contenders), "the queue")
    print(queue.stats)


def sync(scale):
    host = np.random.default_rng(0).random(round(2**27 * scale))
    with gf.Engine(device="cuda"):
        ours, theirs = gf.sync_in(host).persist(), cupy.asarray(host)
        require_equal("gpuflow", gf.sync_out(ours), host)
        require_equal("CuPy", theirs.get(), host)
        inward = {
            "cupy.asarray": lambda: cupy.asarray(host),
            "gf.sync_in": lambda: gf.sync_in(host).persist(),
        }
        outward = {".get()": theirs.get, "gf.sync_out": lambda: gf.sync_out(ours)}
        report(f"{host.nbytes >> 20:,} MiB in", timed(inward), "gf.sync_in")
        report(f"{host.nbytes >> 20:,} MiB out", timed(outward), "gf.sync_out")


def feed_case(frames, smoothings, count):
    """Each frame is smoothed so many times and summed. Milliseconds a frame, by a difference."""
    size, resident = len(frames[0]), gf.sync_in(frames[0]).persist()
    pool, target = gf.StreamPool(8), cupy.empty(size, "f4")
    by_stripes = timed({k: partial(pool.copy, target, frames[0], k) for k in (1, 2, 3, 4, 6, 8)})

    def work(total, frame):
        smooth = lambda x: (x + gf.shift(x, 1, periodic=True)) / 2  # noqa: E731
        return total + gf.loop(smooth, frame, steps=smoothings).sum()

    def items(n):
        return (frames[k % len(frames)] for k in range(n))

    def fed(n):
        step = lambda total: work(total, gf.feed(items(n), like=frames[0]))  # noqa: E731
        return float(gf.loop(step, np.float64(0), steps=n))

    def computed(n):
        return float(
            gf.loop(lambda t: work(t, resident + 0 * t.astype("f4")), np.float64(0), steps=n)
        )

    def copied(n):
        for frame in items(n):
            pool.copy(target, frame, min(by_stripes, key=by_stripes.get))

    if not np.isclose(fed(9), sum(frame.sum(dtype=float) for frame in items(9)), rtol=1e-4):
        raise SystemExit("the fed loop has the wrong answer")
    runs = {"transfer": copied, "compute": computed, "fed": fed}
    times = timed({(w, n): lambda f=f, n=n: f(n) for w, f in runs.items() for n in (10, count)})
    return {who: (times[who, count] - times[who, 10]) / (count - 10) for who in runs}


def feed(scale):
    rows, random = [], np.random.default_rng(0)
    for size, pinned, counts, frames_fed in [
        (1 << 24, False, (2, 50, 150), 50),
        (1 << 24, True, (2, 50), 50),
        (1 << 21, False, (2, 200), 110),
        (102_400, False, (2,), 310),
    ]:
        size = round(size * scale)
        frames = [(cupyx.empty_pinned if pinned else np.empty)(size, "f4") for _ in range(4)]
        for frame in frames:
            frame[:] = random.random(size, "f4")
        for smoothings in counts:
            with gf.Engine(device="cuda"):
                times = feed_case(frames, smoothings, frames_fed)
            name = f"{size / 2**18:.3g} MiB{', pinned' * pinned}, {smoothings} passes"
            ratio = times["fed"] / max(times["transfer"], times["compute"])
            cells = {f"{who}, ms": f"{value:.2f}" for who, value in times.items()}
            rows.append({"Frame": name, **cells, "over the slower": f"{ratio:.2f}"})
    print_rows(rows)


if __name__ == "__main__":
    parser = option_parser(__doc__, merger, collatz, alignment, sync, feed)
    parser.add_argument("--scale", type=float, default=1, help="of each part's usual size")
    options = parser.parse_args()
    for part in options.parts:
        part(options.scale)
