"""Runs a list of launches on a CPU, sharing each kernel's blocks among a team of threads.

OpenMP would wait for all its threads at each kernel, so one that had lost its core to another
program would cost a time slice every time. Here each share is offered to a helper, and the first
free thread takes any share that has not been started. No result depends on who runs a block.
"""

from ..codegen.ctext.source import Code
from ..support.settings import MOST_THREADS

_TEAM = f"""
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
long syscall(long, ...);

// In nanoseconds. A waiting thread keeps its core at first, and in the end it sleeps.
#define SPINNING 20000
#define AWAKE 1000000
#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX()
#endif

typedef void (*Kernel)(const int64 *arguments, int first_block, int end_block);
typedef struct {{ int64 length; Kernel kernel; int64 is_uneven, arguments[]; }} Launch;
enum {{ DONE, OFFERED, TAKEN, AWAITED }};
typedef struct {{
  _Alignas(128) atomic_int state;
  atomic_int is_asleep;
  const Launch *launch;
}} Share;

// Share 0 is the caller's, and each of the others has a helper.
static struct {{
  Share shares[{MOST_THREADS} + 1];
  _Alignas(128) atomic_int next_block;
  _Alignas(128) atomic_int is_busy;
  int helpers;
}} team;

FUNCTION int64 now(void) {{
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}}

FUNCTION void futex(atomic_int *word, int operation, int value) {{
  syscall(SYS_futex, word, operation, value, (void *)0);
}}

FUNCTION void run_share(const Launch *launch, int number) {{
  const int64 *arguments = launch->arguments, blocks = arguments[0], threads = arguments[1];
  if (!launch->is_uneven)
    launch->kernel(arguments, blocks * number / threads, blocks * (number + 1) / threads);
  else
    for (int block; (block = team.next_block++) < blocks;)
      launch->kernel(arguments, block, block + 1);
}}

// Runs a share unless another thread has taken it.
FUNCTION int take(Share *share) {{
  if (!atomic_compare_exchange_strong(&share->state, &(int){{OFFERED}}, TAKEN)) return 0;
  run_share(share->launch, share - team.shares);
  if (atomic_exchange(&share->state, DONE) == AWAITED) futex(&share->state, FUTEX_WAKE_PRIVATE, 1);
  return 1;
}}

// A helper holds no work now, so it costs nothing to yield to another program.
FUNCTION void await_offer(Share *own) {{
  for (int64 since = now(), turn = 1; own->state != OFFERED; turn++) {{
    RELAX();
    const int64 waited = turn % 16 ? 0 : now() - since;
    if (waited > AWAKE) {{
      own->is_asleep = 1;
      if (own->state != OFFERED) futex(&own->is_asleep, FUTEX_WAIT_PRIVATE, 1);
      own->is_asleep = 0;
      return;
    }}
    if (waited > SPINNING) sched_yield();
  }}
}}

static void *help(void *own) {{
  for (;;) {{
    await_offer(own);
    for (Share *share = own; share->state == OFFERED && take(share);) share++;
  }}
}}

// A share that is long overdue has lost its core, and may get this one if the caller sleeps.
FUNCTION void await_end(Share *share, int64 deadline) {{
  for (int64 turn = 1; share->state != DONE; turn++) {{
    RELAX();
    if (turn % 16 || now() < deadline) continue;
    atomic_compare_exchange_strong(&share->state, &(int){{TAKEN}}, AWAITED);
    futex(&share->state, FUTEX_WAIT_PRIVATE, AWAITED);
  }}
}}

static void disband(void) {{ memset(&team, 0, sizeof team); }}
// A forked process has none of the helpers.
__attribute__((constructor)) static void prepare(void) {{ pthread_atfork(0, 0, disband); }}

// Helpers get no signals. If one cannot be started, the others run its share.
FUNCTION void recruit(int helpers) {{
  sigset_t all, own;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &own);
  for (pthread_t thread; team.helpers < helpers;)
    pthread_create(&thread, 0, help, &team.shares[++team.helpers]);
  pthread_sigmask(SIG_SETMASK, &own, 0);
}}

// The caller works alone while another has the team.
FUNCTION void run(const Launch *launch) {{
  const int blocks = launch->arguments[0], threads = launch->arguments[1];
  if (threads < 2 || atomic_exchange(&team.is_busy, 1)) {{
    launch->kernel(launch->arguments, 0, blocks);
    return;
  }}
  if (team.helpers < threads - 1) recruit(threads - 1);
  Share *const first = team.shares + 1, *const end = team.shares + threads;
  if (launch->is_uneven) team.next_block = 0;
  for (Share *share = first; share < end; share++) {{
    share->launch = launch;
    atomic_store_explicit(&share->state, OFFERED, memory_order_release);
  }}
  atomic_thread_fence(memory_order_seq_cst);
  for (Share *share = first; share < end; share++)
    if (share->is_asleep && atomic_exchange(&share->is_asleep, 0))
      futex(&share->is_asleep, FUTEX_WAKE_PRIVATE, 1);
  const int64 start = now();
  run_share(launch, 0);
  const int64 stop = now(), deadline = stop + 2 * SPINNING + LESSER(stop - start, AWAKE);
  for (Share *share = first; share < end; share++) if (share->state == OFFERED) take(share);
  for (Share *share = first; share < end; share++) await_end(share, deadline);
  atomic_store_explicit(&team.is_busy, 0, memory_order_release);
}}
"""
RUN_LAUNCHES = Code(
    (("int64 *", "launches"),),
    (_TEAM,),
    "  for (const int64 *at = launches; *at; at += *at) run((const Launch *)at);",
)
"""Its argument is the words of each `Launch`, and then a zero."""
