/* XXH3-128 with seed 0 and the default secret, in its canonical (big-endian) form. The algorithm and its constants
   are Yann Collet's. The tests compare it with the xxhash library at every length where its cases meet. */
#include "kernel.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel is for little-endian machines. featcache works without it."
#endif

typedef uint64_t u64;
typedef struct { u64 low, high; } Pair;

static const uint8_t SECRET[192] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};
static const u64 S1 = 0x9E3779B1, S2 = 0x85EBCA77, S3 = 0xC2B2AE3D;
static const u64 P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9;
static const u64 P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

static u64 word(const uint8_t *at) { u64 value; memcpy(&value, at, 8); return value; }
static uint32_t half(const uint8_t *at) { uint32_t value; memcpy(&value, at, 4); return value; }
static u64 key(size_t at) { return word(SECRET + at) ^ word(SECRET + at + 8); }
static u64 shifted(u64 value, int bits) { return value ^ value >> bits; }
static u64 stirred(u64 value) { return shifted(shifted(value, 37) * 0x165667919E3779F9, 32); }
static u64 stirred_well(u64 value) { return shifted(shifted(shifted(value, 33) * P2, 29) * P3, 32); }

static Pair product(u64 a, u64 b) {
    __uint128_t whole = (__uint128_t)a * b;
    return (Pair){(u64)whole, (u64)(whole >> 64)};
}

static u64 folded(const uint8_t *data, const uint8_t *secret) {
    Pair whole = product(word(data) ^ word(secret), word(data + 8) ^ word(secret + 8));
    return whole.low ^ whole.high;
}

static Pair up_to_16(const uint8_t *data, size_t size) {
    if (!size) return (Pair){stirred_well(key(64)), stirred_well(key(80))};
    if (size <= 3) {
        uint32_t all = data[size - 1] | (uint32_t)size << 8 | (uint32_t)data[0] << 16 | (uint32_t)data[size / 2] << 24;
        uint32_t reversed = __builtin_bswap32(all), turned = reversed << 13 | reversed >> 19;
        return (Pair){stirred_well(all ^ half(SECRET) ^ half(SECRET + 4)),
                      stirred_well(turned ^ half(SECRET + 8) ^ half(SECRET + 12))};
    }
    if (size <= 8) {
        Pair m = product((half(data) | (u64)half(data + size - 4) << 32) ^ key(16), P1 + 4 * size);
        m.high += 2 * m.low;
        return (Pair){shifted(shifted(m.low ^ m.high >> 3, 35) * 0x9FB21C651E98DF25, 28), stirred(m.high)};
    }
    u64 last = word(data + size - 8), keyed = last ^ key(48);
    Pair m = product(word(data) ^ last ^ key(32), P1);
    m.high += keyed + (uint32_t)keyed * (S2 - 1);
    Pair n = product((m.low + ((u64)(size - 1) << 54)) ^ __builtin_bswap64(m.high), P2);
    return (Pair){stirred(n.low), stirred(n.high + m.high * P2)};
}

static Pair mixed(Pair sum, const uint8_t *a, const uint8_t *b, size_t secret) {
    return (Pair){(sum.low + folded(a, SECRET + secret)) ^ (word(b) + word(b + 8)),
                  (sum.high + folded(b, SECRET + secret + 16)) ^ (word(a) + word(a + 8))};
}

static Pair up_to_240(const uint8_t *data, size_t size) {
    Pair sum = {size * P1, 0};
    if (size <= 128) {
        for (size_t at = (size + 31) / 32; at--;) sum = mixed(sum, data + 16 * at, data + size - 16 * at - 16, 32 * at);
    } else {
        for (size_t at = 0; at + 32 <= size; at += 32) {
            sum = mixed(sum, data + at, data + at + 16, at < 128 ? at : at - 125);
            if (at == 96) sum = (Pair){stirred(sum.low), stirred(sum.high)};
        }
        sum = mixed(sum, data + size - 16, data + size - 32, 103);
    }
    return (Pair){stirred(sum.low + sum.high), -stirred(sum.low * P1 + sum.high * P4 + size * P2)};
}

/* Add `count` stripes of 64 bytes to the eight lanes. The secret moves on by 8 bytes for each. */
static void add_stripes(u64 *lanes, const uint8_t *data, size_t count, const uint8_t *secret) {
    for (; count--; data += 64, secret += 8)
        for (int lane = 0; lane < 8; lane++) {
            u64 value = word(data + 8 * lane), keyed = value ^ word(secret + 8 * lane);
            lanes[lane ^ 1] += value;
            lanes[lane] += (keyed & 0xFFFFFFFF) * (keyed >> 32);
        }
}

#if defined(__x86_64__) && !defined(FEATCACHE_PORTABLE)
#include <immintrin.h>

__attribute__((target("avx2")))
static void add_stripes_avx2(u64 *lanes, const uint8_t *data, size_t count, const uint8_t *secret) {
    __m256i sums[2];
    memcpy(sums, lanes, 64);
    for (; count--; data += 64, secret += 8)
        for (int side = 0; side < 2; side++) {
            __m256i values = _mm256_loadu_si256((const void *)(data + 32 * side));
            __m256i keyed = values ^ _mm256_loadu_si256((const void *)(secret + 32 * side));
            __m256i products = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
            sums[side] = _mm256_add_epi64(sums[side], _mm256_add_epi64(products, _mm256_shuffle_epi32(values, 0x4E)));
        }
    memcpy(lanes, sums, 64);
}
#define ADD_STRIPES (__builtin_cpu_supports("avx2") ? add_stripes_avx2 : add_stripes)
#else
#define ADD_STRIPES add_stripes
#endif

static Pair longer(const uint8_t *data, size_t size) {
    u64 lanes[8] = {S3, P1, P2, P3, P4, S2, P5, S1};
    const uint8_t *at = data;
    size_t stripes = (size - 1) / 64;
    for (; stripes >= 16; stripes -= 16, at += 1024) {
        /* The processor's own prefetching stops at the end of each page. */
        for (size_t byte = 2048; byte < 3072 && byte < 64 * stripes; byte += 64) __builtin_prefetch(at + byte);
        ADD_STRIPES(lanes, at, 16, SECRET);
        for (int lane = 0; lane < 8; lane++) lanes[lane] = (shifted(lanes[lane], 47) ^ word(SECRET + 128 + 8 * lane)) * S1;
    }
    ADD_STRIPES(lanes, at, stripes, SECRET);
    ADD_STRIPES(lanes, data + size - 64, 1, SECRET + 121);
    Pair sum = {size * P1, ~(size * P2)};
    for (int byte = 0; byte < 64; byte += 16) {
        sum.low += folded((const uint8_t *)lanes + byte, SECRET + 11 + byte);
        sum.high += folded((const uint8_t *)lanes + byte, SECRET + 117 + byte);
    }
    return (Pair){stirred(sum.low), stirred(sum.high)};
}

void xxh3_128(uint8_t digest[16], const uint8_t *data, size_t size) {
    Pair hash = size <= 16 ? up_to_16(data, size) : size <= 240 ? up_to_240(data, size) : longer(data, size);
    u64 canonical[2] = {__builtin_bswap64(hash.high), __builtin_bswap64(hash.low)};
    memcpy(digest, canonical, 16);
}
