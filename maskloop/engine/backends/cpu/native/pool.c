#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Waking a thread takes as long as a small loop, so a worker waits this long for the next before it sleeps.
 * Any longer, and it takes the core from MLX's own thread.
 * Nothing here calls sched_yield, which gives a whole time slice to any other process, however low its priority. */
#define LINGER_NS 50000

/* A thread that is this late may have lost its core. Sleeping offers it ours. */
#define STRAGGLER_NS 200000

/* While other work has a core, the system may wake a worker on the caller's, where its spinning holds the caller up.
 * It stands aside for this long, and then wakes on a free core if there is one. */
#define ASIDE_NS 1000000

/* How much of the coming loop's memory an idle thread fetches, and how much between two checks for work. */
#define EXPECTED_BYTES (128 * 1024)
#define FETCH_BYTES 1024

#define RELAXED memory_order_relaxed

/* Apart by two lines, since a core fetches lines in pairs. */
#define APART _Alignas(2 * LINE_BYTES)

struct share {
    APART _Atomic uint64_t tasks; /* The first unclaimed one in the low half, and the end in the high half. */
    const char *_Atomic expected;
    struct pool *pool;
    pthread_t thread;
};

struct signal {
    pthread_cond_t news;
    atomic_int sleepers;
};

struct pool {
    pthread_mutex_t lock;
    struct signal wake, done;
    int threads;
    atomic_bool closing;
    APART task_fn fn;
    const void *job;
    atomic_long loops, unfinished;
    atomic_int callers_core;
    struct share shares[];
};

/* A sleeper counts itself before it last reads the news, so either it sees the news or this sees it. */
static void announce(struct pool *pool, struct signal *signal) {
    if (!signal->sleepers) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&signal->news);
    pthread_mutex_unlock(&pool->lock);
}

/* An owner takes from the front, and others from the back. Returns -1 if none is left. */
static long claim(struct share *share, bool own) {
    uint64_t tasks = share->tasks;
    while ((uint32_t)tasks < tasks >> 32) {
        if (atomic_compare_exchange_weak(&share->tasks, &tasks, own ? tasks + 1 : tasks - (1ULL << 32)))
            return own ? (uint32_t)tasks : (tasks >> 32) - 1;
    }
    return -1;
}

/* `fn` and `job` are read only after a claim: the loop can't end, nor the next begin, until that is reported. */
static void drain(struct pool *pool, int self) {
    long finished = 0;
    for (int i = 0; i < pool->threads; i++) {
        struct share *share = &pool->shares[(self + i) % pool->threads];
        for (long task; (task = claim(share, i == 0)) >= 0; finished++) pool->fn(pool->job, task);
    }
    if (finished && atomic_fetch_sub(&pool->unfinished, finished) == finished) announce(pool, &pool->done);
}

static long long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Spins and then sleeps, until `count` is `value` or, if not `equal`, until it is anything else. */
static void await(struct share *self, struct signal *signal, atomic_long *count, long value, bool equal) {
    struct pool *pool = self->pool;
    const char *expected = atomic_load_explicit(&self->expected, RELAXED);
    const long long until = now_ns() + (expected || signal == &pool->done ? STRAGGLER_NS : LINGER_NS);
    for (long fetched = 0; now_ns() < until;) {
        if ((*count == value) == equal) return;
        if (!expected || fetched == EXPECTED_BYTES) continue;
        for (long end = fetched + FETCH_BYTES; fetched < end; fetched += LINE_BYTES)
            __builtin_prefetch(expected + fetched, 0, SECOND_LEVEL);
    }
    pthread_mutex_lock(&pool->lock);
    signal->sleepers++;
    while ((*count == value) != equal) pthread_cond_wait(&signal->news, &pool->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *argument) {
    struct share *self = argument;
    struct pool *pool = self->pool;
    for (long seen = 0;;) {
        await(self, &pool->wake, &pool->loops, seen, false);
        seen = pool->loops;
        if (pool->closing) return NULL;
        const int core = sched_getcpu();
        if (core >= 0 && core == pool->callers_core) nanosleep(&(struct timespec){.tv_nsec = ASIDE_NS}, NULL);
        else drain(pool, self - pool->shares);
    }
}

struct pool *pool_open(int threads) {
    const size_t bytes = sizeof(struct pool) + threads * sizeof(struct share);
    struct pool *pool = aligned_alloc(_Alignof(struct pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake.news, NULL);
    pthread_cond_init(&pool->done.news, NULL);
    for (int i = 0; i < threads; i++) pool->shares[i].pool = pool;
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        struct share *share = &pool->shares[pool->threads];
        if (pthread_create(&share->thread, NULL, work, share)) break;
    }
    return pool;
}

void pool_close(struct pool *pool) {
    pool->closing = true;
    pool->loops++;
    announce(pool, &pool->wake);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->shares[i].thread, NULL);
    pthread_cond_destroy(&pool->wake.news);
    pthread_cond_destroy(&pool->done.news);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int pool_threads(const struct pool *pool) { return pool->threads; }

/* Where a thread's share starts. The caller's is never the smaller: it is the first to begin. */
static uint64_t first_task(const struct pool *pool, int thread, long tasks) {
    return (tasks * thread + pool->threads - 1) / pool->threads;
}

void pool_run(struct pool *pool, task_fn fn, const void *job, long tasks) {
    if (tasks == 1) fn(job, 0);
    if (tasks <= 1) return;
    pool->fn = fn;
    pool->job = job;
    atomic_store_explicit(&pool->callers_core, sched_getcpu(), RELAXED);
    atomic_store_explicit(&pool->unfinished, tasks, RELAXED);
    for (int i = 0; i < pool->threads; i++) {
        const uint64_t share = first_task(pool, i, tasks) | first_task(pool, i + 1, tasks) << 32;
        atomic_store_explicit(&pool->shares[i].tasks, share, memory_order_release);
    }
    pool->loops++;
    announce(pool, &pool->wake);
    drain(pool, 0);
    if (pool->unfinished) await(pool->shares, &pool->done, &pool->unfinished, 0, true);
}

void pool_expect(struct pool *pool, const void *memory, long stride, long tasks) {
    for (int i = 0; i < pool->threads; i++) {
        const char *start = memory ? (const char *)memory + first_task(pool, i, tasks) * stride : NULL;
        atomic_store_explicit(&pool->shares[i].expected, start, RELAXED);
    }
}
