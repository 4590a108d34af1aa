/* io_uring, by its system calls. Where the system lacks or forbids it, as containers often do, nothing is read here. */
#define _GNU_SOURCE
#include "kernel.h"

#if defined(__linux__) && __has_include(<linux/io_uring.h>)
#include <linux/io_uring.h>
#include <sys/syscall.h>
#endif

#if defined(IORING_FEAT_RW_CUR_POS) && defined(__NR_io_uring_setup) /* Linux 5.6, which brought IORING_OP_READ */
#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#define RINGS 16

typedef struct {
    atomic_bool in_use;
    int descriptor;
    struct io_uring_params layout;
    uint8_t *queues; /* NULL until it is set up */
    size_t queues_size;
    struct io_uring_sqe *requests;
} Ring;

static Ring rings[RINGS];
static atomic_int allowed = -1;

#define FIELD(ring, offset) ((atomic_uint *)((ring)->queues + (ring)->layout.offset))
#define REQUESTS_SIZE (MOST_MOVES * sizeof(struct io_uring_sqe))

static void tear_down(Ring *ring) {
    uint8_t *queues = ring->queues;
    if (!queues) return;
    ring->queues = NULL;
    munmap(queues, ring->queues_size);
    munmap(ring->requests, REQUESTS_SIZE);
    close(ring->descriptor);
}

static bool set_up(Ring *ring) {
    struct io_uring_params layout = {0};
    int descriptor = (int)syscall(__NR_io_uring_setup, MOST_MOVES, &layout), access = PROT_READ | PROT_WRITE;
    if (descriptor < 0) return false;
    size_t asking = layout.sq_off.array + layout.sq_entries * sizeof(unsigned);
    size_t answering = layout.cq_off.cqes + layout.cq_entries * sizeof(struct io_uring_cqe);
    size_t size = asking > answering ? asking : answering;
    void *queues = mmap(NULL, size, access, MAP_SHARED, descriptor, IORING_OFF_SQ_RING);
    void *requests = mmap(NULL, REQUESTS_SIZE, access, MAP_SHARED, descriptor, IORING_OFF_SQES);
    if (queues == MAP_FAILED || requests == MAP_FAILED || !(layout.features & IORING_FEAT_RW_CUR_POS)) {
        if (queues != MAP_FAILED) munmap(queues, size);
        if (requests != MAP_FAILED) munmap(requests, REQUESTS_SIZE);
        close(descriptor);
        return false;
    }
    ring->descriptor = descriptor, ring->layout = layout, ring->queues_size = size, ring->requests = requests;
    atomic_thread_fence(memory_order_release); /* A forked child must see all of it, or none. */
    ring->queues = queues;
    return true;
}

static Ring *borrow(void) {
    for (Ring *ring = rings; ring < rings + RINGS; ring++) {
        if (atomic_exchange(&ring->in_use, true)) continue;
        if (ring->queues || set_up(ring)) return ring;
        ring->in_use = false;
        break;
    }
    return NULL;
}

bool rings_allowed(void) {
    if (allowed < 0) {
        Ring trial = {0};
        allowed = set_up(&trial);
        tear_down(&trial);
    }
    return allowed;
}

void ring_read(Read *reads, size_t count) {
    Ring *ring = borrow();
    if (!ring) return;
    unsigned first = *FIELD(ring, sq_off.tail), tail = first, answered = 0;
    for (size_t at = 0; at < count; at++) {
        const Read *read = &reads[at];
        if (read->descriptor < 0 || read->size > INT32_MAX) continue;
        unsigned slot = tail++ % MOST_MOVES;
        ring->requests[slot] = (struct io_uring_sqe){
            .opcode = IORING_OP_READ, .fd = read->descriptor, .off = (uint64_t)read->offset,
            .addr = (uintptr_t)read->to, .len = (unsigned)read->size, .user_data = at};
        ((unsigned *)FIELD(ring, sq_off.array))[slot] = slot;
    }
    *FIELD(ring, sq_off.tail) = tail;
    const struct io_uring_cqe *answers = (void *)FIELD(ring, cq_off.cqes);
    while (answered < tail - first) {
        unsigned unsent = tail - *FIELD(ring, sq_off.head), awaited = tail - first - answered;
        if (syscall(__NR_io_uring_enter, ring->descriptor, unsent, awaited, IORING_ENTER_GETEVENTS, NULL, 0) < 0
            && errno != EINTR) {
            /* What was not taken is withdrawn. What was must be waited for, since it writes to our memory. */
            *FIELD(ring, sq_off.tail) = tail = *FIELD(ring, sq_off.head);
            if (errno == EPERM || errno == ENOSYS) allowed = 0;
            sched_yield();
        }
        unsigned head = *FIELD(ring, cq_off.head), end = *FIELD(ring, cq_off.tail);
        for (; head != end; head++, answered++) {
            const struct io_uring_cqe *answer = &answers[head % ring->layout.cq_entries];
            if (answer->res > 0) reads[answer->user_data].done = (size_t)answer->res;
        }
        *FIELD(ring, cq_off.head) = head;
    }
    ring->in_use = false;
}

/* The queues are shared memory, which the parent goes on using. */
void rings_after_fork(void) {
    for (Ring *ring = rings; ring < rings + RINGS; ring++) {
        tear_down(ring);
        ring->in_use = false;
    }
}

#else
bool rings_allowed(void) { return false; }
void ring_read(Read *reads, size_t count) { (void)reads, (void)count; }
void rings_after_fork(void) {}
#endif
