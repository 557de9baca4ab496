// Prints the bytes a second that PROCESSES reach together on arrays of MIB in all.
// An element is four reads and one write, near CG's mix. The write is in place, so the cache
// fetches no line that is not counted.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// The gap keeps the arrays from falling on the same cache sets.
enum { ARRAYS = 4, PASSES = 5, REPEATS = 8, GAP = 1096 };

static void require(int ok, const char *what) {
  if (!ok) perror(what), exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void *map(size_t bytes, int sharing) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "mmap");
  return memory;
}

static void sweep(size_t n, double *restrict a, const double *b, const double *c, const double *d) {
  for (size_t i = 0; i < n; i++) a[i] += b[i] * c[i] + d[i];
}

int main(int argc, char **argv) {
  if (argc != 3) return fputs("usage: stream PROCESSES MIB\n", stderr), 2;
  int processes = atoi(argv[1]), rank = 0;
  size_t n = ((size_t)atol(argv[2]) << 20) / (ARRAYS * sizeof(double) * processes);
  size_t stride = n + GAP, bytes = ARRAYS * stride * sizeof(double);
  double *a = map(bytes, MAP_PRIVATE);
  madvise(a, bytes, MADV_HUGEPAGE);  // as NumPy does for large arrays

  pthread_barrier_t *barrier = map(sizeof *barrier, MAP_SHARED);
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  require(pthread_barrier_init(barrier, &shared, processes) == 0, "barrier");
  for (int next = 1; next < processes && rank == 0; next++) {
    pid_t child = fork();
    require(child >= 0, "fork");
    if (child == 0) rank = next, prctl(PR_SET_PDEATHSIG, SIGKILL);
  }

  for (size_t i = 0; i < ARRAYS * stride; i++) a[i] = 1;
  double best = 1e300;
  for (int repeat = 0; repeat < REPEATS; repeat++) {
    // The clock starts before the barrier: a process that wakes late must not shorten the time.
    pthread_barrier_wait(barrier);
    double start = now();
    pthread_barrier_wait(barrier);
    sweep(n, a, a + stride, a + 2 * stride, a + 3 * stride);
    pthread_barrier_wait(barrier);
    double seconds = now() - start;
    if (seconds < best) best = seconds;
  }

  int wrong = 0, status;
  for (size_t i = 0; i < n; i++) wrong |= a[i] != 1 + 2 * REPEATS;
  while (wait(&status) > 0) wrong |= status != 0;
  if (rank == 0 && !wrong) printf("%.0f\n", PASSES * sizeof(double) * n * processes / best);
  return wrong;
}
