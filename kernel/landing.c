/* Each thread keeps the memory that its reads land in, since faulting in fresh pages costs more than filling them. */
#define _GNU_SOURCE
#include "kernel.h"

#include <pthread.h>
#include <sys/mman.h>

#define KEPT_BYTES ((size_t)8 << 20) /* More than a piece of a job needs, unless it hashes one large value. */

static pthread_key_t kept;

static uint8_t *fresh(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef __linux__
    /* A fork during a direct read could otherwise give the bytes to the child's copy of a page. */
    madvise(memory, size, MADV_DONTFORK);
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}

static void at_thread_end(void *memory) { munmap(memory, KEPT_BYTES); }

int landing_setup(void) { return pthread_key_create(&kept, at_thread_end); }

uint8_t *landing_take(size_t size) {
    if (size > KEPT_BYTES) return fresh(size);
    uint8_t *memory = pthread_getspecific(kept);
    return memory ? memory : fresh(KEPT_BYTES);
}

void landing_give_back(uint8_t *memory, size_t size) {
    if (size > KEPT_BYTES) munmap(memory, size);
    else if (pthread_setspecific(kept, memory)) munmap(memory, KEPT_BYTES);
}

void landing_after_fork(void) { pthread_setspecific(kept, NULL); }
