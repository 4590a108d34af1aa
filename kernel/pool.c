/* The threads that carry out jobs, piece by piece and oldest first. They start when there is work and end when idle. */
#define _GNU_SOURCE
#include "kernel.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#define IDLE_SECONDS 2
#define SPIN_NANOSECONDS 60000    /* Falling asleep and being woken takes about this long. */
#define WAITING_THREADS 64        /* They sleep in reads, so they are not counted against the CPUs. */
#define PIECE_BYTES (128 << 10)
#define RING_PIECE_BYTES (4 << 20)
#define STACK_BYTES (512 << 10)

/* What a piece mostly does. Each kind has its own limit of threads. */
typedef enum { COMPUTES, RINGS, WAITS, KINDS } Kind;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_came = PTHREAD_COND_INITIALIZER, job_ended = PTHREAD_COND_INITIALIZER;
static struct {
    Job *queue; /* those that have moves left to take */
    unsigned limit[KINDS], busy[KINDS];
    unsigned idle, coming; /* threads that sleep, and that were called but have not yet looked for work */
    unsigned generation;   /* counts forks */
    atomic_bool stirred;   /* A job has come since a thread began to spin. */
} pool;

/* The lock is held for a moment only, so it is worth trying for before sleeping on it. */
static void take_lock(void) {
    for (int tries = 0; tries < 200; tries++)
        if (!pthread_mutex_trylock(&lock)) return;
    pthread_mutex_lock(&lock);
}

/* Let go of the lock until `flag` is set, or for a short while. */
static void spin_until(atomic_bool *flag) {
    pthread_mutex_unlock(&lock);
    for (int64_t end = now() + SPIN_NANOSECONDS; !*flag && now() < end;) {}
    take_lock();
}

static Kind kind_of(const Job *job) {
    return !job->route->reads ? COMPUTES : job->route->ring ? RINGS : job->route->slow ? WAITS : COMPUTES;
}

static Job *next_job(void) {
    Job *job = pool.queue;
    while (job && pool.busy[kind_of(job)] >= pool.limit[kind_of(job)]) job = job->next;
    return job;
}

static void dequeue(Job *job) {
    Job **link = &pool.queue;
    while (*link && *link != job) link = &(*link)->next;
    if (*link) *link = job->next;
    job->taken = job->count;
}

static void *serve(void *);

/* One thread at a time is called. It calls the next if work is left. */
static void call_for_help(void) {
    if (pool.coming || !next_job()) return;
    if (pool.idle) {
        pool.coming = 1;
        pthread_cond_signal(&work_came);
        return;
    }
    pthread_t thread;
    pthread_attr_t attributes;
    sigset_t blocked, before;
    if (pthread_attr_init(&attributes)) return;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    /* If no thread can start, whoever waits for a job does all of it. */
    pool.coming = !pthread_create(&thread, &attributes, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

/* Called with the lock, which it lets go of meanwhile. */
static void do_piece(Job *job, Kind kind) {
    size_t most = MOST_MOVES, most_bytes = kind == RINGS ? RING_PIECE_BYTES : PIECE_BYTES, count = 0;
    /* Reads that may wait are taken few at a time, or the first would hold up the others. */
    if (job->route->reads && kind != RINGS) most = kind == WAITS ? 1 : 1 + (size_t)job->route->quick_reads / 4;
    const Move *moves = job->moves + job->taken;
    for (size_t bytes = 0; count < most && count < MOST_MOVES && bytes < most_bytes && job->taken < job->count; job->taken++) {
        bytes += moves[count].size + moves[count].padding;
        count++;
    }
    if (job->taken == job->count) dequeue(job);
    job->running++;
    call_for_help();
    pthread_mutex_unlock(&lock);
    Failure failure = carry_out(job->route, moves, count, job->work);
    take_lock();
    if (!failure.error && job->running == 1 && job->taken == job->count && job->route->has_read) {
        pthread_mutex_unlock(&lock);
        failure = confirm_reads(job->route, job->moves, job->count);
        take_lock();
    }
    if (failure.error && !job->failure.error) {
        job->failure = failure;
        dequeue(job);
    }
    if (!--job->running && job->taken == job->count) {
        job->done = true; /* Its owner may free it from here on. */
        pthread_cond_broadcast(&job_ended);
    }
}

static void *serve(void *unused) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "featcache-copy");
    /* So that waking does not push aside the thread that woke it, which is usually the trainer. */
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
#endif
    pthread_mutex_lock(&lock);
    for (bool waited_in_vain = false;;) {
        pool.coming = 0;
        for (Job *job; (job = next_job()); waited_in_vain = false) {
            Kind kind = kind_of(job);
            pool.busy[kind]++;
            do_piece(job, kind);
            pool.busy[kind]--;
        }
        if (waited_in_vain) break;
        if (!pool.coming && !pool.busy[COMPUTES] && !pool.busy[WAITS]) {
            pool.coming = 1, pool.stirred = false;
            spin_until(&pool.stirred);
            pool.coming = 0;
            if (next_job()) continue;
        }
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += IDLE_SECONDS;
        pool.idle++;
        waited_in_vain = pthread_cond_timedwait(&work_came, &lock, &until) != 0;
        pool.idle--;
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

static void enqueue(Job *job) {
    Job **link = &pool.queue;
    while (*link) link = &(*link)->next;
    job->taken = job->running = 0, job->generation = pool.generation, job->next = NULL;
    *link = job;
    pool.stirred = true;
}

void pool_start(Job *job, unsigned threads) {
    if ((job->done = !job->count)) return;
    take_lock();
    pool.limit[COMPUTES] = threads, pool.limit[RINGS] = threads + 1, pool.limit[WAITS] = WAITING_THREADS;
    enqueue(job);
    /* Waking a thread takes longer than a small copy does. */
    size_t bytes = 0;
    for (size_t at = 0; at < job->count && bytes < PIECE_BYTES; at++) bytes += job->moves[at].size + 256;
    if (bytes >= PIECE_BYTES || job->route->reads || pool.queue != job) call_for_help();
    pthread_mutex_unlock(&lock);
}

void pool_finish(Job *job, bool cancel) {
    take_lock();
    /* The threads that had begun it stayed in the parent process. Doing a move twice does no harm. */
    if (!job->done && job->generation != pool.generation) enqueue(job);
    if (cancel && !job->done) {
        dequeue(job);
        job->done = !job->running;
    }
    for (bool spun = false; !job->done;) {
        /* Rather than sleep while others end its last pieces, go on with the next job, if that cannot block. */
        Job *next = job->taken < job->count ? job : pool.queue;
        if (next == job || (next && !cancel && kind_of(next) == COMPUTES)) do_piece(next, kind_of(next));
        else if (!spun) spin_until(&job->done), spun = true;
        else pthread_cond_wait(&job_ended, &lock);
    }
    pthread_mutex_unlock(&lock);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

static void after_fork_in_child(void) {
    pthread_mutex_unlock(&lock);
    pthread_cond_init(&work_came, NULL);
    pthread_cond_init(&job_ended, NULL);
    pool.queue = NULL, pool.idle = pool.coming = 0, pool.generation++;
    for (Kind kind = 0; kind < KINDS; kind++) pool.busy[kind] = 0;
    rings_after_fork();
    landing_after_fork();
}

int pool_setup(void) {
    return guard_setup() || landing_setup() || pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
