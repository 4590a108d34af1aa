/* Where some columns' chunks lie, from the footers of many files, for format/parquet/joined_chunks.py.
   It takes only sound footers that have one given schema. Python reads any other, and says what is wrong with it. */
#include "compact.h"
#include "kernel.h"

#include <string.h>

static bool skip(Input *in, int kind, int depth) {
    uint64_t length = kind == DOUBLE ? 8 : 1;
    if (I16 <= kind && kind <= I64) return read_varint(in, &length);
    if (!depth || kind < YES || kind == MAP || kind > STRUCT) return false;
    if (kind == STRUCT) {
        for (int64_t field = 0; (kind = read_field(in, &field));)
            if (kind != YES && kind != NO && !skip(in, kind, depth - 1)) return false;
        return true;
    }
    if (kind == LIST || kind == SET) {
        if ((kind = read_list_head(in, &length)) < 0) return false;
        while (length--)
            if (!skip(in, kind, depth - 1)) return false;
        return true;
    }
    if ((kind == BINARY && !read_varint(in, &length)) || length > (uint64_t)(in->end - in->at)) return false;
    in->at += length;
    return true;
}

static bool skip_field(Input *in, int kind) { return kind == YES || kind == NO || skip(in, kind, MOST_DEPTH); }

static bool read_number(Input *in, int kind, int64_t *number) {
    uint64_t spelled;
    return I16 <= kind && kind <= I64 && read_varint(in, &spelled) && (*number = unzigzag(spelled)) >= 0;
}

static bool structs_follow(Input *in, int kind, size_t count) {
    uint64_t length;
    return kind == LIST && read_list_head(in, &length) == STRUCT && length == count;
}

/* A ColumnMetaData. */
static bool read_metadata(Input *in, Chunk *chunk) {
    static const uint8_t one_plain_page[] = {0x1C, 0x15, 0, 0x15, 0, 0x15, 2, 0}; /* as `encoding_stats` spells it */
    int64_t dictionary = 0, *numbers[] = {[4] = &chunk->codec, [5] = &chunk->num_values, [6] = &chunk->decoded_size,
                                          [7] = &chunk->size, [9] = &chunk->start, [11] = &dictionary};
    *chunk = (Chunk){.start = -1, .size = -1, .decoded_size = -1, .num_values = -1, .codec = -1};
    int kind;
    for (int64_t field = 0; (kind = read_field(in, &field));) {
        const uint8_t *from = in->at;
        int64_t *number = 0 <= field && field <= 11 ? numbers[field] : NULL;
        if (!(number ? read_number(in, kind, number) : skip_field(in, kind))) return false;
        if (field == 13) chunk->direct = in->at - from == sizeof one_plain_page && !memcmp(from, one_plain_page, sizeof one_plain_page);
    }
    chunk->direct &= !dictionary && !chunk->codec;
    if (dictionary) chunk->start = dictionary;
    return (chunk->start | chunk->size | chunk->decoded_size | chunk->num_values | chunk->codec) >= 0;
}

/* A ColumnChunk, which must lie between the file's first four bytes and `end`. */
static bool read_chunk(Input *in, Chunk *chunk, int64_t end) {
    bool found = false;
    int kind;
    for (int64_t field = 0; (kind = read_field(in, &field));)
        if (!(field == 3 ? (found = kind == STRUCT && read_metadata(in, chunk)) : skip_field(in, kind))) return false;
    return found && chunk->start >= 4 && chunk->start <= end && chunk->size <= end - chunk->start;
}

static bool read_group(Input *in, const Wanted *wanted, int64_t end, uint8_t *out) {
    int64_t rows = -1;
    bool found = false;
    int kind;
    for (int64_t field = 0; (kind = read_field(in, &field));) {
        if (field != 1) {
            if (!(field == 3 ? read_number(in, kind, &rows) : skip_field(in, kind))) return false;
            continue;
        }
        if (!(found = structs_follow(in, kind, wanted->leaves))) return false;
        for (size_t leaf = 0, taken = 0; leaf < wanted->leaves; leaf++) {
            Chunk chunk;
            if (!read_chunk(in, &chunk, end)) return false;
            if (wanted->flags[leaf] && taken < wanted->count) memcpy(out + taken++ * sizeof chunk, &chunk, sizeof chunk);
        }
    }
    for (size_t at = 0; at < wanted->count; at++) memcpy(out + at * sizeof(Chunk) + offsetof(Chunk, rows), &rows, sizeof rows);
    return found;
}

bool read_footer(const uint8_t *footer, size_t size, int64_t end, size_t groups, const Wanted *wanted, uint8_t *out) {
    Input *in = &(Input){footer, footer + size};
    bool same_schema = false, found = false;
    int kind;
    for (int64_t field = 0; (kind = read_field(in, &field));) {
        const uint8_t *from = in->at;
        if (!(field == 4 ? (found = structs_follow(in, kind, groups)) : skip_field(in, kind))) return false;
        if (field == 2) same_schema = (size_t)(in->at - from) == wanted->schema_size && !memcmp(from, wanted->schema, wanted->schema_size);
        for (size_t group = 0; field == 4 && group < groups; group++)
            if (!read_group(in, wanted, end, out + group * wanted->count * sizeof(Chunk))) return false;
    }
    return same_schema && found;
}
