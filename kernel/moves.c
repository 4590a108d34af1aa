/* One piece of a job: bytes from memory, maps or reads, copied, decoded or hashed into their places. */
#define _GNU_SOURCE
#include "kernel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define WAITED_NANOSECONDS 50000 /* A read from the page cache takes a few thousand, and under one for each byte. */
#define QUICK_AGAIN 32
#define PASSING_FILES 16         /* that one thread has open at a time, beyond those that are kept */
#define FETCHED_AHEAD 6          /* moves */
#define KEPT_PAGES 8192          /* of checksums: 128 MiB, which cover 128 GiB */
#define LINE_BYTES 64
#define LEAST_STREAMED 512
#define FETCHED_BYTES 256        /* After these the processor sees the pattern. Asking for more only stalls it. */

typedef struct {
    Route *route;
    const Move *moves;
    size_t count;
    Work work;
    bool intact;
    Failure failure;
    const uint8_t *from[MOST_MOVES]; /* NULL for a move that must be read */
} Piece;

/* The next two write past the processor's caches. A batch's memory was last written by some other core, and taking
   it from that core's cache costs as much as the copy itself. `size` is at least LINE_BYTES. */

/* Meanwhile it fetches as many bytes from `coming`, which may be any address. */
static void stream_copy(uint8_t *to, const uint8_t *from, size_t size, uintptr_t coming) {
    size_t done = -(uintptr_t)to % LINE_BYTES;
    if (done) memcpy(to, from, done);
#ifdef __SSE2__
    for (; done + LINE_BYTES <= size; done += LINE_BYTES) {
        __builtin_prefetch((const void *)(coming + done));
        __m128i parts[4];
        for (int at = 0; at < 4; at++) parts[at] = _mm_loadu_si128((const __m128i *)(from + done) + at);
        for (int at = 0; at < 4; at++) _mm_stream_si128((__m128i *)(to + done) + at, parts[at]);
    }
#else
    (void)coming;
#endif
    if (done < size) memcpy(to + done, from + done, size - done);
}

static void stream_fill(uint8_t *to, uint8_t byte, size_t size) {
    size_t done = -(uintptr_t)to % LINE_BYTES;
    memset(to, byte, done);
#ifdef __SSE2__
    for (; done + LINE_BYTES <= size; done += LINE_BYTES)
        for (int at = 0; at < 4; at++) _mm_stream_si128((__m128i *)(to + done) + at, _mm_set1_epi8((char)byte));
#endif
    memset(to + done, byte, size - done);
}

static void pad(const Route *route, const Move *move, bool streaming) {
    uint8_t *to = move->to + move->size / route->stored_line * route->line;
    size_t size = move->padding, done = size < route->fill_size ? size : route->fill_size;
    if (!memcmp(route->fill, route->fill + 1, route->fill_size - 1)) {
        if (streaming && size >= LEAST_STREAMED) stream_fill(to, route->fill[0], size);
        else memset(to, route->fill[0], size);
        return;
    }
    memcpy(to, route->fill, done);
    for (; done < size; done *= 2) memcpy(to + done, to, done < size - done ? done : size - done);
}

/* `later` is where a move that comes soon will read, or NULL. */
static void deliver(const Piece *piece, const Move *move, const uint8_t *from, const uint8_t *later) {
    const Route *route = piece->route;
    bool streaming = piece->work == STREAMING;
    uintptr_t coming = later && move->size <= BLOCK_BYTES ? (uintptr_t)later : (uintptr_t)from + BLOCK_BYTES / 2;
    if (piece->work == HASHING) xxh3_128(move->to, from, move->size);
    else if (route->width) decode_int8(move->to, from, move->size / route->stored_line, route->width, route->dtype);
    else if (from != move->to && streaming && move->size >= LEAST_STREAMED) stream_copy(move->to, from, move->size, coming);
    else if (from != move->to) memcpy(move->to, from, move->size);
    if (move->padding) pad(route, move, streaming);
}

/* The file of a move whose blocks must be checked before its bytes count, or NULL. */
static File *unchecked_file(const Route *route, const Move *move) {
    File *file = route->checks && move->size ? route->sources[move->source].file : NULL;
    /* Direct reads come from the disk every time. */
    return file && file->covered && (route->direct || !blocks_known(file, move->offset, move->size)) ? file : NULL;
}

/* While `checking`, a move is likely to be read from the start of its block. */
static void fetch_early(const Piece *piece, size_t at, bool checking) {
    if (at >= piece->count || !piece->from[at]) return;
    uintptr_t first = (uintptr_t)piece->from[at], last = first + piece->moves[at].size;
    if (checking) first -= first % BLOCK_BYTES;
    for (uintptr_t byte = first; byte < last && byte < first + FETCHED_BYTES; byte += 64) __builtin_prefetch((void *)byte);
    /* The processor's own prefetching stops at the end of a page. */
    uintptr_t next_page = first - first % BLOCK_BYTES + BLOCK_BYTES;
    if (next_page < last) __builtin_prefetch((void *)next_page);
}

static void deliver_from_memory(void *argument) {
    Piece *piece = argument;
    File *file = NULL;
    for (size_t at = 1; at < FETCHED_AHEAD; at++) fetch_early(piece, at, false);
    for (size_t at = 0; at < piece->count; at++) {
        const Move *move = &piece->moves[at];
        fetch_early(piece, at + FETCHED_AHEAD, file);
        if (!piece->from[at]) continue;
        file = unchecked_file(piece->route, move);
        if (file && !check_mapped_blocks(file, move->offset, move->size)) piece->failure = (Failure){DAMAGED, move->source};
        deliver(piece, move, piece->from[at], at + 2 < piece->count ? piece->from[at + 2] : NULL);
    }
    atomic_thread_fence(memory_order_acquire);
    int64_t time = now();
    for (size_t at = 0; at < piece->count; at++) {
        file = piece->from[at] && piece->moves[at].size ? piece->route->sources[piece->moves[at].source].file : NULL;
        if (file && !map_is_intact(file, time)) piece->intact = false;
    }
}

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static int finish_read(File *file, Read *read) {
    bool kept;
    int error = 0, descriptor = file_open(file, false, &kept, &error);
    while (!error && read->done < read->size) {
        size_t left = read->size - read->done;
        ssize_t got = pread(descriptor, read->to + read->done, left < INT32_MAX ? left : INT32_MAX,
                            read->offset + (int64_t)read->done);
        if (got > 0) read->done += (size_t)got;
        else if (got == 0) error = CUT_SHORT;
        else if (errno != EINTR) error = errno;
    }
    if (descriptor >= 0 && !kept) close(descriptor);
    return error;
}

/* Through the ring, past the page cache, or both. What is refused or left undone is then read plainly.
   It returns how many it has tried, which is fewer than all if many files' descriptors cannot be kept. */
static size_t try_reads(const Route *route, const Move *const *moves, Read *reads, size_t most) {
    bool kept[MOST_MOVES];
    int error;
    size_t count = 0;
    for (size_t passing = 0; count < most && passing < PASSING_FILES; passing += !kept[count++])
        reads[count].descriptor = file_open(route->sources[moves[count]->source].file, route->direct, &kept[count], &error);
    if (route->ring) ring_read(reads, count);
    for (size_t at = 0; at < count; at++) {
        Read *read = &reads[at];
        if (read->descriptor < 0) continue;
        ssize_t got = route->ring ? 0 : pread(read->descriptor, read->to, read->size, read->offset);
        if (got > 0) read->done = (size_t)got;
        if (!kept[at]) close(read->descriptor);
    }
    return count;
}

/* The pool lets many threads read while reads wait, and only as many as there are CPUs while they do not. */
static void note_pace(Route *route, size_t count, size_t bytes, int64_t nanoseconds) {
    if (route->direct || nanoseconds > WAITED_NANOSECONDS + (int64_t)(count * 5000 + bytes)) {
        route->quick_reads = 0;
        route->slow = true;
    } else if (route->quick_reads < 1 << 20 && (route->quick_reads += (int)count) >= QUICK_AGAIN) {
        route->slow = false;
    }
}

static atomic_int kept_pages;

/* Read the stored checksums of the blocks in `size` bytes from `offset`. */
static int read_sums(File *file, int64_t offset, size_t size, uint8_t *sums) {
    size_t blocks = (size + BLOCK_BYTES - 1) / BLOCK_BYTES;
    return finish_read(file, &(Read){-1, file->covered + offset / BLOCK_BYTES * SUM_BYTES, blocks * SUM_BYTES, 0, sums});
}

/* The stored checksums from the block at `offset` to the end of its page, or NULL if that page cannot be kept.
   Without them, each small row from a distant file system would wait for two reads. */
static const uint8_t *kept_sums(File *file, int64_t offset) {
    const int64_t page_bytes = (int64_t)PAGE_BLOCKS * BLOCK_BYTES, start = offset - offset % page_bytes;
    _Atomic(uint8_t *) *place = &file->sum_pages[offset / page_bytes];
    if (!*place && kept_pages < KEPT_PAGES) {
        uint8_t *page = malloc(PAGE_BLOCKS * SUM_BYTES), *none = NULL;
        size_t size = (size_t)(file->covered - start < page_bytes ? file->covered - start : page_bytes);
        if (page && !read_sums(file, start, size, page) && atomic_compare_exchange_strong(place, &none, page)) kept_pages++;
        else free(page);
    }
    return *place ? *place + (offset - start) / BLOCK_BYTES * SUM_BYTES : NULL;
}

void forget_sums(File *file) {
    for (int64_t page = 0; page * PAGE_BLOCKS * BLOCK_BYTES < file->covered; page++) {
        uint8_t *sums = atomic_exchange(&file->sum_pages[page], NULL);
        if (sums) kept_pages--;
        free(sums);
    }
}

/* `read` has whole blocks of the file. They are checked in stretches that each lie within one page. */
static int check_read(File *file, const Read *read) {
    enum { STRETCH_BYTES = 256 * BLOCK_BYTES };
    uint8_t own[STRETCH_BYTES / BLOCK_BYTES * SUM_BYTES];
    for (size_t at = 0, size; at < read->size; at += size) {
        int64_t offset = read->offset + (int64_t)at;
        size = STRETCH_BYTES - (size_t)(offset % STRETCH_BYTES);
        if (size > read->size - at) size = read->size - at;
        const uint8_t *sums = kept_sums(file, offset);
        int error = sums ? 0 : read_sums(file, offset, size, own);
        if (error) return error;
        if (!check_blocks(file, offset, size, read->to + at, sums ? sums : own)) return DAMAGED;
    }
    return 0;
}

/* End a move's read, which may be wider than the move. Check it if it must be `checked`, and deliver it. */
static int deliver_read(const Piece *piece, const Move *move, Read *read, bool checked) {
    File *file = piece->route->sources[move->source].file;
    size_t before = (size_t)(move->offset - read->offset);
    /* The last block may be short. */
    size_t needed = checked ? (size_t)(file->covered - read->offset) : before + move->size;
    if (needed < read->size) read->size = needed;
    int error = read->done < read->size ? finish_read(file, read) : 0;
    if (!error && checked) error = check_read(file, read);
    if (!error) deliver(piece, move, read->to + before, NULL);
    return error;
}

static Failure deliver_by_reading(Piece *piece) {
    Route *route = piece->route;
    const Move *moves[MOST_MOVES];
    Read reads[MOST_MOVES];
    bool checked[MOST_MOVES], lands = piece->work == HASHING || route->width || route->direct;
    size_t count = 0, bytes = 0;
    for (size_t at = 0; at < piece->count; at++) {
        if (piece->from[at]) continue;
        const Move *move = moves[count] = &piece->moves[at];
        lands |= checked[count] = unchecked_file(route, move);
        size_t within_block = route->direct || checked[count] ? BLOCK_BYTES - 1 : 0;
        size_t before = (size_t)move->offset & within_block, size = (before + move->size + within_block) & ~within_block;
        reads[count++] = (Read){-1, move->offset - (int64_t)before, size, 0, move->to};
        bytes += size;
    }
    Failure failure = {0};
    uint8_t *landing = NULL;
    if (!count) return failure;
    if (!route->has_read) route->has_read = true;
    if (lands) {
        if (!(landing = landing_take(bytes))) return (Failure){ENOMEM, moves[0]->source};
        for (size_t at = 0, used = 0; at < count; used += reads[at++].size) reads[at].to = landing + used;
    }
    int64_t began = now();
    for (size_t at = 0; (route->ring || route->direct) && at < count;) at += try_reads(route, moves + at, reads + at, count - at);
    for (size_t at = 0; at < count && !failure.error; at++)
        failure = (Failure){deliver_read(piece, moves[at], &reads[at], checked[at]), moves[at]->source};
    note_pace(route, count, bytes, now() - began);
    if (landing) landing_give_back(landing, bytes);
    return failure;
}

Failure carry_out(Route *route, const Move *moves, size_t count, Work work) {
    static const uint8_t nothing[1];
    Piece piece = {.route = route, .moves = moves, .count = count, .work = work, .intact = true};
    for (size_t at = 0; at < count; at++) {
        if (!moves[at].size) {
            piece.from[at] = nothing;
            continue;
        }
        const Source *source = &route->sources[moves[at].source];
        const uint8_t *memory = source->memory;
        if (source->file && source->file->mappable && route->maps) memory = file_map(source->file);
        piece.from[at] = memory ? memory + moves[at].offset : NULL;
    }
    if (!guarded(deliver_from_memory, &piece) || !piece.intact) {
        /* Reading says which file it was and why: cut short, changed or an I/O error. Memory has no other way. */
        piece.failure = (Failure){0};
        for (size_t at = 0; at < count; at++)
            if (moves[at].size && route->sources[moves[at].source].file) piece.from[at] = NULL;
        if (!guarded(deliver_from_memory, &piece)) return (Failure){EFAULT, moves[0].source};
    }
    Failure failure = piece.failure.error ? piece.failure : deliver_by_reading(&piece);
#ifdef __SSE2__
    if (work == STREAMING) _mm_sfence(); /* A lock does not order stores that go past the caches. */
#endif
    return failure;
}

/* A read that is under way while its file is cut can give zeros for the bytes that went, and still count them. */
Failure confirm_reads(const Route *route, const Move *moves, size_t count) {
    static atomic_ullong calls;
    unsigned long long call = ++calls;
    for (const Move *move = moves; move < moves + count; move++) {
        File *file = move->size ? route->sources[move->source].file : NULL;
        if (!file || file->measured == call) continue;
        file->measured = call;
        int error = file_check(file);
        if (error) return (Failure){error, move->source};
    }
    return (Failure){0};
}
