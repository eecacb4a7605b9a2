/* A small thread pool for loops of tens to hundreds of microseconds.
 *
 * OpenMP would do, but its wait policy belongs to the whole process and is fixed when the host first loads
 * it. Here each thread, the caller among them, has a share of a loop's tasks and claims them one at a time, in
 * order, so that it reads memory straight through. Then it takes what the others have left, so a worker that
 * is asleep or has no core never holds a loop up. */
#pragma once

#define LINE_BYTES 64
/* The cache to prefetch into. The first level has too few misses in flight for a stream from memory. */
#define SECOND_LEVEL 2

struct pool;
typedef void (*task_fn)(const void *job, long task);

/* `threads` counts the caller. Returns NULL if there is no memory. */
struct pool *pool_open(int threads);
void pool_close(struct pool *pool);
int pool_threads(const struct pool *pool);

/* Runs fn(job, 0) to fn(job, tasks - 1), and returns when all have ended. One caller at a time. */
void pool_run(struct pool *pool, task_fn fn, const void *job, long tasks);

/* A hint that a loop is coming, after the next, whose `tasks` read `stride` bytes each from `memory` on. A thread
 * with nothing to do stays awake longer, and fetches the start of its share. NULL says that none is coming. */
void pool_expect(struct pool *pool, const void *memory, long stride, long tasks);
