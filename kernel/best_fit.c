/* `bins_of` of readers/batches/best_fit.py, which explains it. The two must agree on every example. */
#include "kernel.h"

#include <stdlib.h>
#include <string.h>

#define SLACK 256
#define SWAPS 8

typedef struct { int64_t length; size_t index; } Example;

typedef struct {
    const Packing *given;
    int64_t number;    /* of the bin that is being filled */
    Example *waiting;  /* by length, then index */
    size_t waiting_count;
    size_t *arrived;   /* from `oldest` to `newest`, and among them some that have been taken since */
    size_t oldest, newest, capacity;
} Packer;

static uint64_t load(const uint8_t *array, size_t size, size_t at) {
    uint16_t two;
    uint32_t four;
    uint64_t eight;
    if (size == 1) return array[at];
    if (size == 2) return memcpy(&two, array + 2 * at, 2), two;
    if (size == 4) return memcpy(&four, array + 4 * at, 4), four;
    return memcpy(&eight, array + 8 * at, 8), eight;
}

static int64_t length_of(const Packing *given, size_t index) {
    return (int64_t)load(given->lengths, given->length_size, index);
}

static void set_bin(const Packing *given, size_t index, int64_t bin) {
    if (given->bin_size == 1) given->bins[index] = (uint8_t)bin;
    else if (given->bin_size == 2) memcpy(given->bins + 2 * index, &(int16_t){(int16_t)bin}, 2);
    else if (given->bin_size == 4) memcpy(given->bins + 4 * index, &(int32_t){(int32_t)bin}, 4);
    else memcpy(given->bins + 8 * index, &bin, 8);
}

/* How many waiting examples sort before this one. */
static size_t place_of(const Packer *self, int64_t length, size_t index) {
    size_t low = 0, high = self->waiting_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        Example other = self->waiting[middle];
        if (other.length < length || (other.length == length && other.index < index)) low = middle + 1;
        else high = middle;
    }
    return low;
}

static size_t count_within(const Packer *self, int64_t length) { return place_of(self, length, SIZE_MAX); }

static bool add_waiting(Packer *self, size_t index) {
    if (self->newest == self->capacity) {
        self->newest -= self->oldest;
        memmove(self->arrived, self->arrived + self->oldest, self->newest * sizeof(size_t));
        self->oldest = 0, self->capacity = 2 * self->newest + 64;
        size_t *resized = realloc(self->arrived, self->capacity * sizeof(size_t));
        if (!resized) return false;
        self->arrived = resized;
    }
    self->arrived[self->newest++] = index;
    Example example = {length_of(self->given, index), index};
    size_t place = place_of(self, example.length, index);
    memmove(self->waiting + place + 1, self->waiting + place, (self->waiting_count++ - place) * sizeof(Example));
    self->waiting[place] = example;
    return true;
}

static Example take(Packer *self, size_t place) {
    Example example = self->waiting[place];
    memmove(self->waiting + place, self->waiting + place + 1, (--self->waiting_count - place) * sizeof(Example));
    set_bin(self->given, example.index, self->number);
    return example;
}

/* Trade the bin's last members, but never its first, for waiting examples that close the gap. */
static bool trade(Packer *self, const Example *members, size_t count, int64_t gap) {
    size_t traded = count - 1 < SWAPS ? count - 1 : SWAPS;
    if (1 < traded && traded < self->waiting_count && 2 * gap > self->waiting[0].length) {
        uint64_t least = (uint64_t)self->waiting[traded].length, freed = (uint64_t)gap;
        for (size_t at = 0; at < traded; at++)
            least += (uint64_t)self->waiting[at].length, freed += (uint64_t)members[count - 1 - at].length;
        if (least <= freed) gap -= take(self, 0).length;
    }
    for (size_t at = 0; at < traded && !(0 <= gap && gap <= self->given->room / SLACK); at++) {
        Example member = members[count - 1 - at];
        size_t within = count_within(self, member.length + gap), place = within ? within - 1 : 0;
        int64_t gain = self->waiting[place].length - member.length;
        if ((0 < gain && gain <= gap) || (gain < 0 && gap < 0)) {
            take(self, place);
            if (!add_waiting(self, member.index)) return false;
            gap -= gain;
        }
    }
    return true;
}

/* Fill one bin, and move `*next` past the examples that have left the line. */
static bool fill_bin(Packer *self, Example *members, size_t *next) {
    const Packing *given = self->given;
    size_t at = *next, count = 0, within;
    for (; self->waiting_count < given->window && at < given->count; at++)
        if (!add_waiting(self, at)) return false;
    int64_t gap = given->room, full = given->room / SLACK;
    for (; self->oldest < self->newest && count < (at < given->count ? 1 : given->most); self->oldest++) {
        size_t index = self->arrived[self->oldest], place = place_of(self, length_of(given, index), index);
        if (place == self->waiting_count || self->waiting[place].index != index) continue;
        if (count && self->waiting[place].length > gap - given->spare) break;
        gap -= (members[count++] = take(self, place)).length;
    }

    size_t first = at, places = given->most - count;
    for (int64_t length; places && at < given->count && (length = length_of(given, at)) <= gap - given->spare; at++)
        set_bin(given, at, self->number), gap -= length, places--;
    for (size_t index = at - first > SWAPS ? at - SWAPS : first; index < at; index++)
        members[count++] = (Example){length_of(given, index), index};
    *next = at;

    for (; places && gap > full && (within = count_within(self, gap)); places--)
        gap -= (members[count++] = take(self, within - 1)).length;
    return !(places && gap > full && self->waiting_count) || trade(self, members, count, gap);
}

bool lengths_fit(const Packing *given) {
    for (size_t at = 0; at < given->count; at++)
        if (load(given->lengths, given->length_size, at) - 1 >= (uint64_t)given->room) return false;
    return true;
}

bool pack_bins(const Packing *given) {
    size_t window = given->window < given->count ? given->window : given->count;
    Packer packer = {given, .waiting = calloc(window + 1, sizeof(Example)), .arrived = calloc(1, sizeof(size_t))};
    Example *members = calloc(window + SWAPS, sizeof(Example));
    bool fine = packer.waiting && packer.arrived && members;
    for (size_t at = 0; fine && (at < given->count || packer.waiting_count); packer.number++)
        fine = fill_bin(&packer, members, &at);
    free(packer.waiting), free(packer.arrived), free(members);
    return fine;
}
