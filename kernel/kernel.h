/* What the kernel's files share. Only those that include module.h know Python, and they check every bound. */
#ifndef FEATCACHE_KERNEL_H
#define FEATCACHE_KERNEL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* files.c: a data file, opened or mapped by whichever thread first needs it. */
typedef struct {
    char *path;
    int64_t size;
    bool mappable;
    atomic_int descriptors[2];    /* a plain one and a direct one, each -1 while none is kept */
    _Atomic(const uint8_t *) map; /* NULL until it is mapped */
    atomic_ullong measured;       /* the last call of `confirm_reads` that has taken its size */
    /* What shows that the file has been written to since it was first opened. */
    atomic_llong modified;        /* its time, or 0 until it is opened */
    atomic_llong checked_at;      /* when that time was last compared, by `now` */
    atomic_ullong marks[2];       /* its last bytes and those at `mark_offset`, as they were when it was mapped */
    atomic_llong mark_offset;
    atomic_bool changed;
    /* Its block checksums, which format/parquet/blocks.py describes. They are set before any thread checks it. */
    int64_t covered;              /* 0 if it has none */
    uint32_t salt;
    atomic_uchar *sound;          /* a bit for each block that has been found right */
    _Atomic(uint8_t *) *sum_pages; /* the stored checksums that have been read, by page of PAGE_BLOCKS blocks */
} File;

/* In place of an errno. */
#define CUT_SHORT (-1) /* The file has fewer bytes than it should. */
#define DAMAGED (-2)   /* A block does not match its checksum. */
#define CHANGED (-3)   /* The file has been written to, so what is known of it no longer holds. */

/* A descriptor, or -1 and `*error`. Unless it is `*kept` for later calls, the caller closes it.
   A `direct` one reads past the page cache, and only whole, aligned blocks. */
int file_open(File *file, bool direct, bool *kept, int *error);
/* 0 if it still has its size and its time, or else why not. */
int file_check(File *file);
/* Whether all that has been copied from its map came from the file as it was. Call it within `guarded`. */
bool map_is_intact(File *file, int64_t time);
/* NULL if it cannot be mapped. A read then succeeds, or says why. */
const uint8_t *file_map(File *file);
/* These two need that no thread is using the descriptors, or the map. */
void file_close(File *file);
void file_unmap(File *file);
/* Run `work`. False if it touched a mapped page that is gone. Call `arm_guard` first, from one thread at a time. */
bool guarded(void (*work)(void *), void *argument);
void arm_guard(void);
int guard_setup(void);

/* blocks.c: a file's blocks against their checksums. A range here lies within what those cover. */
#define BLOCK_BYTES 4096
#define SUM_BYTES 4
#define PAGE_BLOCKS 4096
#define RECORD_BYTES 16 /* between the checksums and the footer */

/* Whether every block that the range touches has been found right before. */
bool blocks_known(const File *file, int64_t offset, size_t size);
/* Check those that have not, in the file's map. Call it within `guarded`. */
bool check_mapped_blocks(File *file, int64_t offset, size_t size);
/* `data` is whole blocks from `offset` on, and `sums` are their stored checksums. */
bool check_blocks(File *file, int64_t offset, size_t size, const uint8_t *data, const uint8_t *sums);

/* ring.c: many reads with one system call. */
typedef struct {
    int descriptor;
    int64_t offset;
    size_t size, done;
    uint8_t *to;
} Read;

#define MOST_MOVES 128 /* in one piece of a job */

bool rings_allowed(void);
/* Does what it can and sets each `done`. The caller finishes the rest with pread, which reports any error. */
void ring_read(Read *reads, size_t count);
void rings_after_fork(void);

/* landing.c: memory for bytes that are read before they go to their places. It is aligned to BLOCK_BYTES. */
int landing_setup(void);
uint8_t *landing_take(size_t size); /* NULL if there is none. A thread holds one at a time. */
void landing_give_back(uint8_t *memory, size_t size);
void landing_after_fork(void);

/* moves.c: the work itself. */
typedef struct {
    const uint8_t *memory;
    File *file; /* NULL for memory */
    int64_t size;
} Source;

/* What all the jobs of one Copier have in common. */
typedef struct {
    Source *sources;
    bool maps, reads, ring; /* whether files are mapped, whether any is read, and whether through io_uring */
    bool direct;            /* whether reads go past the page cache */
    bool checks;            /* whether blocks are checked, in the files that have checksums */
    uint8_t fill[8];
    size_t fill_size;
    size_t width, stored_line, line; /* int8: a line's values and its bytes before and after decoding; else 0, 1, 1 */
    int dtype;
    atomic_int quick_reads; /* how many in a row did not wait */
    atomic_bool slow;
    atomic_bool has_read;   /* Mapped files too are read if their maps fail. */
} Route;

/* `size` stored bytes of a source go to `to`, and `padding` bytes of the fill follow what they become. */
typedef struct {
    size_t source;
    int64_t offset;
    size_t size, padding;
    uint8_t *to;
} Move;

typedef struct {
    int error; /* an errno, what stands in for one, or 0 */
    size_t source;
} Failure;

typedef enum {
    COPYING,
    STREAMING, /* copying, for an output that is too large to stay in one core's cache */
    HASHING,   /* Each move writes the 16 bytes of its digest in place of its bytes. */
} Work;

int64_t now(void); /* nanoseconds */
Failure carry_out(Route *route, const Move *moves, size_t count, Work work);
/* Free the checksums that reads have kept. No thread may be using the file. */
void forget_sums(File *file);
/* For all of a job's moves, once they are carried out. */
Failure confirm_reads(const Route *route, const Move *moves, size_t count);

/* pool.c: the threads. */
typedef struct Job {
    Route *route;
    Move *moves;
    size_t count;
    Work work;
    /* The rest is the pool's. */
    size_t taken;
    unsigned running, generation;
    atomic_bool done;
    Failure failure;
    struct Job *next;
} Job;

int pool_setup(void);
void pool_start(Job *job, unsigned threads);
/* Return once no thread works on the job. The caller helps, unless it `cancel`s what has not begun. */
void pool_finish(Job *job, bool cancel);

/* indexes.c. The arrays hold 64-bit integers. */
/* For each value, the position of the last of the ascending bounds that is not above it, or -1. */
void last_not_above(uint8_t *out, const uint8_t *bounds, size_t bound_count, const uint8_t *values, size_t count);
/* False if an index is not below `size`. */
bool permute(uint8_t *out, const uint8_t *index, size_t count, uint64_t size, uint64_t width, uint64_t key);

/* best_fit.c */
typedef struct {
    uint8_t *bins;
    const uint8_t *lengths;
    size_t count, bin_size, length_size; /* An item of either array has 1, 2, 4 or 8 bytes. */
    size_t most, window;
    int64_t room, spare;
} Packing;

/* Whether every length is from 1 to `room`. Otherwise the packing might never end. */
bool lengths_fit(const Packing *given);
/* False if memory ran out. */
bool pack_bins(const Packing *given);

/* footers.c */
typedef struct { int64_t start, size, decoded_size, num_values, codec, direct, rows; } Chunk;

typedef struct {
    const uint8_t *schema, *flags; /* the footer's list of schema elements, and a flag for each leaf column */
    size_t schema_size, leaves, count; /* `count` flags are set */
} Wanted;

/* Fill `out` with the wanted chunks of each of the footer's `groups`, all of which must lie before `end`. */
bool read_footer(const uint8_t *footer, size_t size, int64_t end, size_t groups, const Wanted *wanted, uint8_t *out);

/* xxh3.c */
void xxh3_128(uint8_t digest[16], const uint8_t *data, size_t size);

/* int8.c. dtype: 0 float32, 1 float16, 2 bfloat16. */
void decode_int8(uint8_t *out, const uint8_t *stored, size_t lines, size_t width, int dtype);
void encode_int8(uint8_t *stored, const uint8_t *in, size_t lines, size_t width, int dtype);

#endif
