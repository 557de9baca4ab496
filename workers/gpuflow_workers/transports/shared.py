"""Exchanges between the CPU workers of one host, through rings in shared memory.

Each ordered pair of ranks has a ring, with a count of the bytes written and one of those read. An
exchange is a kernel in C, so a loop replays it with no Python in between.
"""

import mmap
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen.ctext.source import Code, Routine
from ..contract.errors import Error
from ..devices.base import Device, Event
from ..devices.probe import SHARED_MEMORY
from .base import Message, Transport
from .gang import Gang

_ALL_RINGS = 1 << 25
"""The bytes of all of a gang's rings: half of the shared memory that Docker gives a container."""
_RING_BYTES = (1 << 12, 1 << 19)
_HEADER = 128
"""A ring's two counts have a cache line each. The word after a count is set if its rank sleeps."""
_ABORTED = -1
"""The first word of a rank's state is 0, this, or 1 more than the peer that it gave up on."""
_LONGEST_WAIT_SECONDS = 1 << 31

_HELPERS = f"""
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
long syscall(long, ...);
typedef struct {{ int64 ring, sends, lane, offset, address, nbytes; }} Message;

// Moves what the ring has room or data for. `moved` counts the bytes of the message's lane.
FUNCTION int64 advance(const Message *message, int64 capacity, int64 *moved) {{
  int64 *written = (int64 *)message->ring, *read = written + {_HEADER // 16};
  int64 *own = message->sends ? written : read, *other = message->sends ? read : written;
  const int64 done = *moved - message->offset, at = *own % capacity;
  if (done < 0) return 0;
  const int64 theirs = __atomic_load_n(other, __ATOMIC_ACQUIRE);
  const int64 possible = theirs - *own + (message->sends ? capacity : 0);
  const int64 count = LESSER(LESSER(possible, capacity - at), message->nbytes - done);
  if (!count) return 0;
  char *ring = (char *)message->ring + {_HEADER} + at, *bytes = (char *)message->address + done;
  memcpy(message->sends ? ring : bytes, message->sends ? bytes : ring, count);
  __atomic_store_n(own, *own + count, __ATOMIC_RELEASE);
  if (__atomic_load_n(other + 1, __ATOMIC_RELAXED)) syscall(SYS_futex, own, FUTEX_WAKE, 1);
  *moved += count;
  return count;
}}

FUNCTION double now(void) {{
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}}

// Sleeps until the peer moves its count, but briefly, since other rings and an abort wake nobody.
FUNCTION void sleep_on(const Message *message, int64 capacity) {{
  int64 *written = (int64 *)message->ring, *read = written + {_HEADER // 16};
  int64 *own = message->sends ? written : read, *other = message->sends ? read : written;
  const int blocking = *own - (message->sends ? capacity : 0);
  __atomic_store_n(own + 1, 1, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, other, FUTEX_WAIT, blocking, &(struct timespec){{0, 200000}});
  __atomic_store_n(own + 1, 0, __ATOMIC_RELAXED);
}}

// A yield lets a peer on this core run, and is quickest. But another program may keep the core for
// a whole time slice. Once that happens we sleep instead, since a waking thread gets the core back.
FUNCTION void give_way(const Message *late, int64 capacity, double waited, double *crowded_until) {{
  const double start = now();
  if (waited > 0.05 || start < *crowded_until) {{
    sleep_on(late, capacity);
    return;
  }}
  sched_yield();
  if (now() - start > 0.002) *crowded_until = now() + 0.03;
}}
"""
_EXCHANGE = Code(
    (
        ("int64 *", "state"),
        *(("int64 ", name) for name in ("capacity", "patience", "to_the_end", "count")),
    ),
    (_HELPERS,),
    """
  const Message *messages = (const Message *)(arguments + 9);
  double *crowded_until = (double *)state + 1, *all_waits = (double *)state + 2;
  int64 *moved = state + 3;
  for (int m = 0; m < count && !to_the_end; m++) moved[messages[m].lane] = 0;
  double idle_since = 0, earlier_waits = 0;
  for (int64 idle = 0; !__atomic_load_n(state, __ATOMIC_RELAXED); idle++) {
    const Message *awaited = 0;
    for (const Message *message = messages; message < messages + count; message++) {
      if (moved[message->lane] >= message->offset + message->nbytes) continue;
      if (advance(message, capacity, moved + message->lane)) idle = 0;
      if (moved[message->lane] < message->offset + message->nbytes) awaited = message;
    }
    if (!awaited || (idle && !to_the_end)) return;
    if (!idle) continue;
    if (idle == 1) idle_since = now(), earlier_waits = *all_waits;
    if (idle < 200 && idle % 16) continue;
    const double waited = now() - idle_since;
    *all_waits = earlier_waits + waited;
    if (idle < 200) continue;
    give_way(awaited, capacity, waited, crowded_until);
    *all_waits = earlier_waits + now() - idle_since;
    if (1000 * waited > patience) *state = 1 + awaited->lane / 2;
  }""",
)


class SharedSegment:
    """Outlives a gang, but not a failed one, which may leave bytes in the rings."""

    def __init__(self, gang: Gang, most: int = _RING_BYTES[1]) -> None:
        """`most` bounds the bytes of a ring."""
        fewest = _RING_BYTES[0]
        self.capacity = max(fewest, min(most, _ALL_RINGS // gang.size**2 // fewest * fewest))
        self._ranks = gang.size
        nbytes = gang.size**2 * (_HEADER + self.capacity)
        # It has a name only until all ranks have mapped it. If one is killed, the others unlink it.
        path = Path(SHARED_MEMORY, gang.name)
        try:
            gang.gather(None)
            if not gang.rank:
                _create(path, nbytes)
            gang.broadcast(None)
            with path.open("r+b") as file:
                self._memory = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
            gang.all_gather(None)
        finally:
            path.unlink(missing_ok=True)
        self._address = self._memory.ctypes.data

    def ring(self, sender: int, receiver: int) -> int:
        index = sender * self._ranks + receiver
        return self._address + index * (_HEADER + self.capacity)


def _create(path: Path, nbytes: int) -> None:
    path.touch(0o600, exist_ok=False)
    try:
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # or a full folder means SIGBUS later
    except OSError as error:
        raise Error(
            f"{SHARED_MEMORY} has no room for {nbytes:,} bytes; enlarge it, or set "
            "gpuflow.transport to comms"
        ) from error


class SharedTransport(Transport):
    capturable = True

    def __init__(self, segment: SharedSegment, device: Device, gang: Gang) -> None:
        self._segment = segment
        self._device = device
        self._gang = gang
        self._state = state = np.zeros(3 + 2 * gang.size, np.int64)
        self._messages: list[int] = []
        gang.inbox.on_abort(lambda: state.put(0, _ABORTED))
        device.load([_EXCHANGE])

    def start(self, sends: Sequence[Message], receives: Sequence[Message], stream: Any) -> None:
        """The messages to a peer form one lane of bytes, and those from it another."""
        rank, ring = self._gang.rank, self._segment.ring
        lanes: Counter[int] = Counter()
        self._messages = []
        for is_send, messages in ((1, sends), (0, receives)):
            for peer, address, nbytes in messages:
                at, lane = ring(rank, peer) if is_send else ring(peer, rank), 2 * peer + is_send
                self._messages += [at, is_send, lane, lanes[lane], address, nbytes]
                lanes[lane] += nbytes
        self._launch(False, stream)

    def finish(self, stream: Any) -> None:
        self._launch(True, stream)

    def _launch(self, to_the_end: bool, stream: Any) -> None:
        patience = int(1000 * min(self._gang.timeout, _LONGEST_WAIT_SECONDS))
        settings = [self._segment.capacity, patience, to_the_end, len(self._messages) // 6]
        arguments = [0, 0, self._state.ctypes.data, *settings, *self._messages]
        self._device.launch(Routine(_EXCHANGE, (), 1), arguments, stream)

    def waited(self) -> float:
        return float(self._state.view(np.float64)[2])

    def wait(self, event: Event) -> None:
        stopped, gang = self._state[0], self._gang
        gang.inbox.raise_if_aborted()
        if stopped:
            raise gang.timed_out(f"worker {gang.members[stopped - 1]}")
