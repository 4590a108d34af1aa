/* Arithmetic on arrays of positions, which takes NumPy many passes. Arrays need not be aligned. */
#include "kernel.h"

#include <string.h>

#define TOGETHER 16 /* Independent values are worked on in step, so that the processor can overlap them. */

static uint64_t load(const uint8_t *array, size_t at) {
    uint64_t value;
    memcpy(&value, array + 8 * at, 8);
    return value;
}

/* Each branch of a binary search is a coin's toss, so there are none. */
void last_not_above(uint8_t *out, const uint8_t *bounds, size_t bound_count, const uint8_t *values, size_t count) {
    for (size_t first = 0; first < count; first += TOGETHER) {
        size_t some = count - first < TOGETHER ? count - first : TOGETHER;
        int64_t wanted[TOGETHER] = {0}, found[TOGETHER];
        memcpy(wanted, values + 8 * first, 8 * some);
        for (size_t at = 0; at < TOGETHER; at++) found[at] = -1;
        for (size_t left = bound_count + 1, half; (half = left / 2); left -= half)
            for (size_t at = 0; at < TOGETHER; at++)
                found[at] += -(int64_t)((int64_t)load(bounds, (size_t)found[at] + half) <= wanted[at]) & (int64_t)half;
        memcpy(out + 8 * first, found, 8 * some);
    }
}

/* The Feistel network of readers/permutation.py, once, for `count` values. */
static inline void feistel(uint64_t *values, size_t count, uint64_t width, uint64_t height, uint64_t key) {
    uint64_t halves[2][TOGETHER];
    for (size_t at = 0; at < count; at++) halves[0][at] = values[at] % width, halves[1][at] = values[at] / width;
    for (uint64_t round = 0; round < 8; round++) {
        uint64_t *target = halves[round % 2], *source = halves[1 - round % 2], modulus = round % 2 ? height : width;
        for (size_t at = 0; at < count; at++) {
            uint64_t mixed = (source[at] + key + round * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9;
            uint64_t sum = target[at] + ((((mixed ^ mixed >> 32) * 0x94D049BB133111EB) >> 32) * modulus >> 32);
            target[at] = sum - modulus < sum ? sum - modulus : sum;
        }
    }
    for (size_t at = 0; at < count; at++) values[at] = halves[1][at] * width + halves[0][at];
}

bool permute(uint8_t *out, const uint8_t *index, size_t count, uint64_t size, uint64_t width, uint64_t key) {
    uint64_t height = (size + width - 1) / width;
    for (size_t first = 0; first < count; first += TOGETHER) {
        size_t some = count - first < TOGETHER ? count - first : TOGETHER;
        uint64_t values[TOGETHER] = {0};
        memcpy(values, index + 8 * first, 8 * some);
        for (size_t at = 0; at < some; at++)
            if (values[at] >= size) return false; /* It might go round for ever. */
        feistel(values, TOGETHER, width, height, key);
        for (size_t at = 0; at < some; at++)
            while (values[at] >= size) feistel(&values[at], 1, width, height, key);
        memcpy(out + 8 * first, values, 8 * some);
    }
    return true;
}
