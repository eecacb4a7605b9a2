#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

/* Waking a thread takes as long as a small loop, so a worker waits this long for the next before it sleeps.
 * Any longer, and it takes the core from MLX's own thread.
 * Nothing here calls sched_yield, which gives a whole time slice to any other process, however low its priority. */
#define LINGER_NS 50000

/* A worker that is this late with the last task may have lost its core. Sleeping offers it ours. */
#define STRAGGLER_NS 100000

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t wake, done;
    task_fn fn;
    const void *job;
    atomic_int unclaimed, unfinished;
    atomic_bool closing;
    int workers;
    pthread_t threads[];
};

static void announce(struct pool *pool, pthread_cond_t *news) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(news);
    pthread_mutex_unlock(&pool->lock);
}

/* `fn` and `job` are read only after a claim: the loop can't end, nor the next begin, while one is held. */
static void drain(struct pool *pool) {
    int left = pool->unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        pool->fn(pool->job, left - 1);
        if (--pool->unfinished == 0) announce(pool, &pool->done);
        left = pool->unclaimed;
    }
}

static long long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *work(void *argument) {
    struct pool *pool = argument;
    while (!pool->closing) {
        drain(pool);
        long long until = now_ns() + LINGER_NS;
        while (!pool->unclaimed && now_ns() < until) continue;
        if (pool->unclaimed) continue;
        pthread_mutex_lock(&pool->lock);
        if (!pool->unclaimed && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

struct pool *pool_open(int threads) {
    struct pool *pool = calloc(1, sizeof *pool + threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_cond_init(&pool->done, NULL);
    while (pool->workers < threads - 1 && !pthread_create(&pool->threads[pool->workers], NULL, work, pool))
        pool->workers++;
    return pool;
}

void pool_close(struct pool *pool) {
    pool->closing = true;
    announce(pool, &pool->wake);
    for (int i = 0; i < pool->workers; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_cond_destroy(&pool->done);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int pool_threads(const struct pool *pool) { return pool->workers + 1; }

void pool_run(struct pool *pool, task_fn fn, const void *job, int tasks) {
    pool->fn = fn;
    pool->job = job;
    pool->unfinished = tasks;
    pool->unclaimed = tasks;
    if (tasks > 1) announce(pool, &pool->wake);
    drain(pool);
    long long until = now_ns() + STRAGGLER_NS;
    while (pool->unfinished && now_ns() < until) continue;
    pthread_mutex_lock(&pool->lock);
    while (pool->unfinished) pthread_cond_wait(&pool->done, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}
