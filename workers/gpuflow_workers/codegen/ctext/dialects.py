"""What differs between C and CUDA C++.

A kernel is written for blocks of threads. On the CPU a block is a run of rows with one thread,
so the operations across threads do nothing there. That thread takes its rows in groups, each
member with its own accumulators, so that the compiler can vectorise. On a GPU a group is one row.

Every kernel starts with two arguments. In a replayed run, `position` numbers the iteration and
`*limit` is the first position that must not run; elsewhere `limit` is null.

From Hopper on, a kernel in a graph starts before the writes of the one before it have landed, and
waits for them. So `READ_OFTEN`, whose cache is not coherent, is for what no kernel of a run writes.
"""

import re

from ...contract.ops.ufuncs import UFUNCS
from ...contract.splits import MOST_ROWS
from .source import Code, Grid

CUDA_THREADS = 512
UNEVEN_THREADS = 128
WARP = 32
CPU_GROUP = 64
MOST_STRIDE = 2**31 - MOST_ROWS
"""The most threads in a grid, or a step past the last row would overflow an `int`."""
_THREADS = {Grid.UNEVEN: UNEVEN_THREADS, Grid.WHOLE: 1024}
_RESIDENT_BLOCKS = {Grid.ROOMY: 1, Grid.WHOLE: 1, Grid.CROWDED: 3}

_TYPES = """\
typedef unsigned char bool8, uint8;
typedef signed char int8;
typedef short int16;
typedef unsigned short uint16;
typedef int int32;
typedef long long int64;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
typedef struct ALIGNED(8) { float32 re, im; } complex64;
typedef struct ALIGNED(16) { float64 re, im; } complex128;
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
// Tells the compiler so, which then drops the test for an index that counts from the end.
#define NOT_NEGATIVE(a) ((a) & 0x7fffffffffffffffLL)
#define CLAMP(a, high) ((a) < 0 ? 0 : LESSER(a, high))
"""

# Reading math.h takes as long as compiling a small kernel, and C lets us declare its functions.
_OPERANDS = {"atan2": 2, "copysign": 2, "fma": 3, "fmod": 2, "hypot": 2, "nextafter": 2, "pow": 2}
_MATH = "".join(
    f"{real} {name}{suffix}({', '.join([real] * _OPERANDS.get(name, 1))}); "
    for name in sorted(set(re.findall(r"@(\w+)", " ".join(UFUNCS.values()))))
    for real, suffix in (("double", ""), ("float", "f"))
)

_C = f"""\
{_MATH}
#define ALIGNED(bytes)
{_TYPES}
#define FUNCTION static inline
#define UNROLL _Pragma("GCC unroll 16")
#define SELDOM_REPEATED
// For loops that do little of the work, and that would take long to vectorise.
#define SCALAR _Pragma("omp simd safelen(1) simdlen(1)")
#define FOLDING SCALAR
#define INF __builtin_inff()
#define THREAD 0
#define THREADS 1
#define LANES 1
#define BARRIER()
#define WARP_BARRIER()
#define IN_BLOCK
#define EACH_MERGED_BLOCK for (int block = first_block; block < end_block; block++)
#define GROUP {CPU_GROUP}
#define CHUNK(rows) ((((rows) + blocks - 1) / blocks + GROUP - 1) / GROUP * GROUP)
#define EACH(type, row, rows, step) \\
  for (type row = LESSER(block * CHUNK(rows), rows), \\
       row##_stop = LESSER((block + 1) * CHUNK(rows), rows); row < row##_stop; row += step)
#define EACH_ROW(type, row, rows) EACH(type, row, rows, 1)
#define EACH_GROUP(first, rows) EACH(int, first, rows, GROUP)
#define EACH_GROUP_BACKWARDS EACH_GROUP
#define MOVE_GROUP(first, from, by) \\
  const int first = from + (by), first##_stop = from##_stop + (by);
#define GROUP_STOP(first) LESSER(first + GROUP, first##_stop)
#define EACH_MEMBER(first) \\
  const int members = GROUP_STOP(first) - first; \\
  _Pragma("GCC ivdep") for (int member = 0; member < members; member++)
#define TEAM(lanes) 1
#define IN_FLIGHT(loads) 1
#define EACH_ITEM(item, items) \\
  for (int64 item = (items) * block / blocks, item##_stop = (items) * (block + 1) / blocks; \\
       item < item##_stop; item++)
// GCC would otherwise unroll a short one first, and then fail to vectorise it.
#define EACH_IN_TILE(v, most, left) \\
  _Pragma("omp simd") for (int v = 0; v < (int)LESSER(most, left); v++)
#define WITHIN(at, stop) (at)
#define IS_WITHIN(at, stop) 1
#define TEAM_REDUCE(value, combine, lanes)
#define BEFORE_LANE(before, value, combine)
#define ANY_LANE(condition) (condition)
#define FROM_TEAM(value, lane, lanes) (value)
#define ACROSS_TEAMS(type, value, combine, lanes)
#define READ_ONCE(address) (*(address))
#define READ_OFTEN(address) (*(address))
#define READ_FRESH(address) (*(address))
#define EACH_IN_TURN(item, items, ticket) for (int64 item = 0; item < (items); item++)
#define IS_MARKED(address, mark) 1
#define MARK(address, mark)
#define WRITE_ONCE(address, value) (*(address) = (value))
#define SHARE(type, name, address, count) const type *name = address;
#define WARP_REDUCE(value, combine)
#define BLOCK_REDUCE(type, value, combine, identity)
#define BLOCK_TOTALS(type, totals, combine, identity)
#define BLOCK_TOTAL(totals, cell) totals[cell][0]
#define EACH_CELL(a, width, wanted) for (int a = 0; a < LESSER(width, wanted); a++)
#define SUM_LANES(target, value, lane, lanes, add) \\
  target = (lane) & ((lanes) - 1) ? add(target, value) : value
#define RANK_IN_BLOCK(flag, before, total) const int before = 0, total = flag
#define COMPARE_AND_SWAP __sync_val_compare_and_swap
#define COUNT(address) __sync_fetch_and_add(address, 1)
#define ONES __builtin_popcount
#define ATOMIC_ADD(address, value) __sync_fetch_and_add(address, value)
#define MAXIMIZER(name, type) FUNCTION void name(type *address, type value) {{ \\
  for (type old = *(volatile type *)address, seen; old < value; old = seen) \\
    if ((seen = COMPARE_AND_SWAP(address, old, value)) == old) break; }}
MAXIMIZER(ATOMIC_MAX, int64)
MAXIMIZER(UNSIGNED_MAX, uint64)
"""

# A kernel is called once for each thread's share of its blocks.
_C_BLOCKS_TOGETHER = """\
#define EACH_BLOCK EACH_MERGED_BLOCK
#define ONE_BLOCK (end_block == blocks)
#define LAST_BLOCK(ticket) (end_block - first_block == blocks || \\
  (__sync_add_and_fetch(ticket, end_block - first_block) == blocks && !(*(ticket) = 0)))
"""
# A member of a merged kernel is called once for each of its blocks, as on a GPU.
_C_BLOCKS_APART = """\
#define EACH_BLOCK
#define ONE_BLOCK (block == blocks - 1)
#define LAST_BLOCK(ticket) (__sync_add_and_fetch(ticket, 1) == blocks && !(*(ticket) = 0))
"""

_CUDA = f"""\
#define ALIGNED(bytes) __align__(bytes)
{_TYPES}
#define FUNCTION static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define SELDOM_REPEATED _Pragma("unroll 1")
#define SCALAR
#define FOLDING _Pragma("unroll 2")
#define INF __longlong_as_double(0x7ff0000000000000LL)
#define THREAD ((int)threadIdx.x)
#define LANES {WARP}
#define BARRIER() __syncthreads()
#define WARP_BARRIER() __syncwarp()
#define IN_BLOCK __shared__
#define EACH_BLOCK
#define EACH_MERGED_BLOCK
#define EACH_ROW(type, row, rows) \\
  _Pragma("unroll 1") \\
  for (type row = block * THREADS + THREAD; row < (type)(rows); row += blocks * THREADS)
#define GROUP 1
#define EACH_GROUP(first, rows) EACH_ROW(int, first, rows)
#define EACH_GROUP_BACKWARDS(first, rows) \\
  _Pragma("unroll 1") \\
  for (int first = ((int)(rows) + LANES - 1) / LANES * LANES - 1 - block * THREADS - THREAD; \\
       first >= 0; first -= blocks * THREADS) if (first < (int)(rows))
#define MOVE_GROUP(first, from, by) const int first = from + (by);
#define EACH_MEMBER(first) const int member = 0;
#define EACH_CELL(a, width, wanted) UNROLL for (int a = 0; a < width; a++)
#define TEAM(lanes) lanes
#define IN_FLIGHT(loads) loads
#define EACH_ITEM(item, items) \\
  _Pragma("unroll 1") for (int64 item = block; item < (items); item += blocks)
#define EACH_IN_TILE(v, most, left) UNROLL for (int v = 0; v < most; v++)
// A thread past the end repeats the last value, so that no branch holds its loads back.
#define WITHIN(at, stop) LESSER(at, (stop) - 1)
#define IS_WITHIN(at, stop) ((at) < (stop))
#define ONE_BLOCK (block == blocks - 1)
#define LAST_BLOCK(ticket) last_block(ticket, blocks)
#define COMPARE_AND_SWAP atomicCAS
#define COUNT(address) atomicAdd(address, 1)
#define ONES __popc
#define ATOMIC_ADD(address, value) atomicAdd((uint64 *)(address), (uint64)(value))
// A stale read can only be too low, and most values then need no atomic operation.
FUNCTION void ATOMIC_MAX(int64 *address, int64 value) {{
  if (__ldcg(address) < value) atomicMax(address, value);
}}
FUNCTION void UNSIGNED_MAX(uint64 *address, uint64 value) {{
  if (__ldcg(address) < value) atomicMax(address, value);
}}

#define LOADER(name, load) \\
  template <class T> FUNCTION T name(const T *p) {{ return load(p); }} \\
  FUNCTION complex64 name(const complex64 *p) {{ \\
    const float2 z = load((const float2 *)p); return {{z.x, z.y}}; }} \\
  FUNCTION complex128 name(const complex128 *p) {{ \\
    const double2 z = load((const double2 *)p); return {{z.x, z.y}}; }}
LOADER(READ_ONCE, __ldcs)
LOADER(READ_OFTEN, __ldg)
LOADER(READ_FRESH, __ldcg)
template <class T> FUNCTION void WRITE_ONCE(T *p, T value) {{ __stcs(p, value); }}
FUNCTION void WRITE_ONCE(complex64 *p, complex64 z) {{ __stcs((float2 *)p, {{z.re, z.im}}); }}
FUNCTION void WRITE_ONCE(complex128 *p, complex128 z) {{ __stcs((double2 *)p, {{z.re, z.im}}); }}

// Copies values to the block's shared memory, in a kernel that has all of it.
#define SHARE(type, name, address, count) \\
  extern __shared__ complex128 whole_room[]; \\
  type *const name = (type *)whole_room; \\
  _Pragma("unroll 8") for (int i = THREAD; i < (count); i += THREADS) name[i] = (address)[i]; \\
  BARRIER();

// Turing holds 1,024 threads. A bound that asks for more is ignored, with its limit on registers.
#if __CUDA_ARCH__ == 750
#define RESIDENT(blocks) LESSER(blocks, 1024 / THREADS)
#else
#define RESIDENT(blocks) blocks
#endif

#if __CUDA_ARCH__ >= 900
#define AWAIT_EARLIER() asm volatile("griddepcontrol.wait;" ::: "memory")
#else
#define AWAIT_EARLIER()
#endif

template <class T> FUNCTION T from_lane(T value, int distance) {{
  return __shfl_xor_sync(~0u, value, distance);
}}
FUNCTION complex64 from_lane(complex64 z, int d) {{
  return {{from_lane(z.re, d), from_lane(z.im, d)}};
}}
FUNCTION complex128 from_lane(complex128 z, int d) {{
  return {{from_lane(z.re, d), from_lane(z.im, d)}};
}}

template <class T> FUNCTION T choose(bool first, T a, T b) {{ return first ? a : b; }}

// Every thread ends with the result.
#define WARP_REDUCE(value, combine) \\
  UNROLL for (int d = LANES / 2; d; d /= 2) value = combine(value, from_lane(value, d))
#define BLOCK_REDUCE(type, value, combine, identity) {{ \\
  __shared__ type of_warp[THREADS / LANES]; \\
  WARP_REDUCE(value, combine); \\
  if (THREAD % LANES == 0) of_warp[THREAD / LANES] = value; \\
  BARRIER(); \\
  value = THREAD % LANES < THREADS / LANES ? of_warp[THREAD % LANES] : identity; \\
  WARP_REDUCE(value, combine); }}
#define TEAM_REDUCE(value, combine, lanes) \\
  UNROLL for (int d = (lanes) / 2; d; d /= 2) value = combine(value, from_lane(value, d))
#define ANY_LANE(condition) __any_sync(~0u, condition)
#define FROM_TEAM(value, lane, lanes) from_lane(value, ((lane) ^ THREAD) & ((lanes) - 1))
// A warp's lanes stay together, so some may get an item past the last.
#define EACH_IN_TURN(item, items, ticket) \\
  for (int64 item; (item = next_items(ticket)) - THREAD % LANES < (items);)
FUNCTION int64 next_items(uint32 *ticket) {{
  const uint32 turn = THREAD % LANES ? 0 : atomicAdd(ticket, 1);
  return (int64)__shfl_sync(~0u, turn, 0) * LANES + THREAD % LANES;
}}
// Whoever sees a mark also sees what was written before it.
#if __CUDA_ARCH__ >= 700
FUNCTION bool IS_MARKED(const uint32 *address, uint32 mark) {{
  uint32 seen;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(address) : "memory");
  return seen == mark;
}}
FUNCTION void MARK(uint32 *address, uint32 mark) {{
  asm volatile("st.release.gpu.u32 [%0], %1;" :: "l"(address), "r"(mark) : "memory");
}}
#else  // Before Volta, a GPU has fences in place of acquire and release, and no warp match.
FUNCTION bool IS_MARKED(const volatile uint32 *address, uint32 mark) {{
  const uint32 seen = *address;
  __threadfence();
  return seen == mark;
}}
FUNCTION void MARK(volatile uint32 *address, uint32 mark) {{
  __threadfence();
  *address = mark;
}}
FUNCTION uint32 __match_any_sync(uint32 lanes, int value) {{
  uint32 equal = 0;
  for (int l = 0; l < LANES; l++) equal |= (uint32)(__shfl_sync(lanes, value, l) == value) << l;
  return equal & lanes;
}}
#endif
// Folds the earlier lanes' values in turn, so that each lane starts where the one before it ends.
#define BEFORE_LANE(before, value, combine) UNROLL for (int l = 0; l < LANES - 1; l++) {{ \\
  const auto other = from_lane(value, l ^ THREAD % LANES); \\
  if (l < THREAD % LANES) before = combine(before, other); }}
// The block's first team ends with each lane's result over all the teams.
#define ACROSS_TEAMS(type, value, combine, lanes) {{ \\
  UNROLL for (int d = LANES / 2; d >= (lanes); d /= 2) \\
    value = combine(value, from_lane(value, d)); \\
  type *of_thread = (type *)shared_totals(); \\
  BARRIER(); \\
  of_thread[THREAD] = value; \\
  BARRIER(); \\
  if (THREAD < (lanes)) for (int at = THREAD + LANES; at < THREADS; at += LANES) \\
    value = combine(value, of_thread[at]); }}
#define SUM_LANES(target, value, lane, lanes, add) \\
  for (int d = 1; __any_sync(~0u, d < (lanes)); d *= 2) {{ \\
    const auto other = from_lane(value, d); \\
    if (d < (lanes)) value = add(value, other); }} \\
  if (!((lane) & ((lanes) - 1))) target = value

// One for all of a kernel's reductions, which take turns.
FUNCTION void *shared_totals() {{
  __shared__ complex128 room[THREADS];
  return room;
}}
// Reduces up to 32 cells over the block, and leaves cell a in thread a. At each step a lane gives
// half of its cells to another, so that all take about as many shuffles as there are cells.
template <class T, int CELLS, class F>
FUNCTION void block_totals(T (&totals)[CELLS][1], F combine, T identity) {{
  constexpr int N = CELLS > 16 ? 32 : CELLS > 8 ? 16 : CELLS > 4 ? 8 : CELLS > 2 ? 4 : 2;
  T own[N];
  UNROLL for (int a = 0; a < N; a++) own[a] = a < CELLS ? totals[a % CELLS][0] : identity;
  UNROLL for (int step = 0; step < 5; step++) {{
    const int d = LANES / 2 >> step, half = N / 2 >> step;
    const bool upper = THREAD & d;
    UNROLL for (int a = 0; a < N / 2; a++) if (a < half) {{
      const T low = own[a], high = own[a + half];
      own[a] = combine(choose(upper, high, low), from_lane(choose(upper, low, high), d));
    }}
    if (!half) own[0] = combine(own[0], from_lane(own[0], d));
  }}
  T *of_thread = (T *)shared_totals();
  BARRIER();
  of_thread[THREAD] = own[0];
  BARRIER();
  if (THREAD >= CELLS) return;
  totals[0][0] = identity;
  UNROLL for (int first = 0; first < THREADS; first += LANES)
    totals[0][0] = combine(totals[0][0], of_thread[first + THREAD * (LANES / N)]);
}}
#define BLOCK_TOTALS(type, totals, combine, identity) \\
  if constexpr (sizeof(totals) == sizeof(type)) \\
    BLOCK_REDUCE(type, totals[0][0], combine, identity) \\
  else block_totals<type>(totals, [](type a, type b) {{ return combine(a, b); }}, identity)
#define BLOCK_TOTAL(totals, cell) totals[0][0]

// How many of the block's threads have the flag: those before this one, and all.
#define RANK_IN_BLOCK(flag, before, total) \\
  __shared__ int flags_of_warp[THREADS / LANES]; \\
  const uint32 flagged = __ballot_sync(~0u, flag); \\
  BARRIER(); \\
  if (THREAD % LANES == 0) flags_of_warp[THREAD / LANES] = __popc(flagged); \\
  BARRIER(); \\
  int before = __popc(flagged & ((1u << THREAD % LANES) - 1)), total = 0; \\
  UNROLL for (int w = 0; w < THREADS / LANES; w++) {{ \\
    if (w < THREAD / LANES) before += flags_of_warp[w]; \\
    total += flags_of_warp[w]; }}

// The block has written its partial results. The ticket wraps to 0 for the next launch.
FUNCTION bool last_block(uint32 *ticket, int blocks) {{
  __shared__ bool last;
  BARRIER();
  if (THREAD == 0) {{
    __threadfence();
    last = atomicInc(ticket, blocks - 1) == blocks - 1;
    if (last) __threadfence();
  }}
  BARRIER();
  return last;
}}
"""


def render_c(code: Code) -> str:
    """One signature for all kernels, so that a loop in C can replay any of them."""
    parameters = [
        ("int ", "blocks"),
        ("int ", "threads"),
        ("int64 *", "limit"),
        ("int64 ", "position"),
        *code.parameters,
    ]
    unpack = "".join(
        f"  {type_}const {name} = ({type_.strip()})arguments[{index}];\n"
        for index, (type_, name) in enumerate(parameters)
    )
    blocks = _C_BLOCKS_APART if code.grid is Grid.MERGED else _C_BLOCKS_TOGETHER
    helpers = "\n".join(code.helpers)
    return (
        f"{_C}{blocks}\n{helpers}\n\n"
        "void kernel(const int64 *arguments, int first_block, int end_block) {\n"
        f"{unpack}{code.body}\n}}\n"
    )


def cuda_threads(grid: Grid) -> int:
    return _THREADS.get(grid, CUDA_THREADS)


def cuda_name(code: Code) -> str:
    return "_".join(["gpuflow", *re.findall("[A-Za-z0-9]+", code.name)])


def render_cuda(code: Code) -> str:
    parameters = "".join(f", {type_}{name}" for type_, name in code.parameters)
    helpers, resident = "\n".join(code.helpers), code.resident or _RESIDENT_BLOCKS.get(code.grid, 2)
    return (
        f"#define THREADS {cuda_threads(code.grid)}\n{_CUDA}\n{helpers}\n\n"
        f'extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT({resident}))\n'
        f"{cuda_name(code)}(int64 *limit, int64 position{parameters}) {{\n"
        "  AWAIT_EARLIER();\n"
        f"  const int block = blockIdx.x, blocks = gridDim.x;\n{code.body}\n}}\n"
    )
