/* A small thread pool for loops of a few hundred microseconds.
 *
 * OpenMP would do, but its wait policy belongs to the whole process and is fixed when the host first loads
 * it. Here tasks are claimed one at a time, the caller among the claimants, so a worker that is asleep or
 * has no core never holds a loop up. */
#pragma once

struct pool;
typedef void (*task_fn)(const void *job, int task);

/* `threads` counts the caller. Returns NULL if there is no memory. */
struct pool *pool_open(int threads);
void pool_close(struct pool *pool);
int pool_threads(const struct pool *pool);

/* Runs fn(job, 0) to fn(job, tasks - 1), and returns when all have ended. One caller at a time. */
void pool_run(struct pool *pool, task_fn fn, const void *job, int tasks);
