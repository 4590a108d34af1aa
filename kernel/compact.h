/* The pieces of Thrift's compact protocol, in which Parquet writes footers. */
#include <stdbool.h>
#include <stdint.h>

#define MOST_DEPTH 32

enum { YES = 1, NO, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT };

typedef struct { const uint8_t *at, *end; } Input;

static inline bool read_varint(Input *in, uint64_t *number) {
    *number = 0;
    for (int shift = 0; shift < 63 && in->at < in->end; shift += 7) {
        *number |= (uint64_t)(*in->at & 0x7F) << shift;
        if (*in->at++ < 0x80) return true;
    }
    return false;
}

static inline int64_t unzigzag(uint64_t number) { return (int64_t)(number >> 1) ^ -(int64_t)(number & 1); }

/* The kind of a struct's next field: 0 at the struct's end, or -1. `number` goes from the last field's to this one's. */
static inline int read_field(Input *in, int64_t *number) {
    uint64_t spelled;
    if (in->at == in->end) return -1;
    int head = *in->at++;
    if (!head) return 0;
    if (head >> 4) *number += head >> 4;
    else if (read_varint(in, &spelled)) *number = unzigzag(spelled);
    else return -1;
    return head & 15 ? head & 15 : -1;
}

/* The kind of a list's items, or -1. */
static inline int read_list_head(Input *in, uint64_t *length) {
    if (in->at == in->end) return -1;
    int kind = *in->at & 15;
    *length = *in->at++ >> 4;
    return *length < 15 || read_varint(in, length) ? kind : -1;
}
