/* Several threads start, cancel and finish jobs on shared files, by every route. It is run under ThreadSanitizer.
   The file at argv[1] has argv[2] bytes, of which the first argv[3] have unsalted block checksums. */
#include "kernel.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CALLERS = 3, ROUNDS = 6, JOBS = 12, MOVES = 40, MOST_BYTES = 20000 };

static uint8_t *content;
static Route routes[5];
static atomic_int wrong;

static void *call(void *argument) {
    unsigned seed = (unsigned)(uintptr_t)argument;
    uint8_t *out = malloc(MOVES * MOST_BYTES);
    for (int count = 0; count < JOBS; count++) {
        Move moves[MOVES];
        Job job = {.route = &routes[rand_r(&seed) % 5], .moves = moves, .count = MOVES, .work = count % 2 ? STREAMING : COPYING};
        for (int at = 0; at < MOVES; at++) {
            size_t source = (size_t)rand_r(&seed) % 2, size = 1 + (size_t)rand_r(&seed) % MOST_BYTES;
            int64_t offset = rand_r(&seed) % (job.route->sources[source].file->covered - (int64_t)size);
            moves[at] = (Move){source, offset, size, 0, out + at * MOST_BYTES};
        }
        bool cancel = rand_r(&seed) % 4 == 0;
        pool_start(&job, 3);
        pool_finish(&job, cancel);
        if (job.failure.error) wrong++;
        for (int at = 0; at < MOVES && !cancel; at++)
            if (memcmp(moves[at].to, content + moves[at].offset, moves[at].size)) wrong++;
    }
    free(out);
    return NULL;
}

int main(int count, char **given) {
    FILE *stream = count == 4 ? fopen(given[1], "rb") : NULL;
    if (!stream || pool_setup()) return 2;
    int64_t size = atoll(given[2]), covered = atoll(given[3]);
    if (!(content = malloc((size_t)size)) || !fread(content, (size_t)size, 1, stream)) return 2;
    arm_guard();
    for (uintptr_t round = 0; round < ROUNDS; round++) {
        File files[2];
        Source sources[2];
        for (int at = 0; at < 2; at++) {
            files[at] = (File){.path = given[1], .size = size, .mappable = true, .descriptors = {-1, -1}, .covered = covered};
            files[at].sound = calloc((size_t)covered / BLOCK_BYTES / 8 + 1, 1);
            files[at].sum_pages = calloc((size_t)covered / BLOCK_BYTES / PAGE_BLOCKS + 1, sizeof *files[at].sum_pages);
            sources[at] = (Source){NULL, &files[at], size};
        }
        /* A map, and then reads with and without a ring, through and past the page cache. */
        for (int at = 0; at < 5; at++)
            routes[at] = (Route){sources, .maps = !at, .reads = at, .ring = at % 2 && rings_allowed(), .direct = at > 2,
                                 .checks = true, .fill_size = 1, .stored_line = 1, .line = 1};
        pthread_t callers[CALLERS];
        for (uintptr_t at = 0; at < CALLERS; at++) pthread_create(&callers[at], NULL, call, (void *)(round * CALLERS + at));
        for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);
        for (int at = 0; at < 2; at++) {
            file_close(&files[at]), file_unmap(&files[at]), forget_sums(&files[at]);
            free(files[at].sound), free((void *)files[at].sum_pages);
        }
    }
    printf("%d wrong\n", wrong);
    return 0;
}
