"""The order of an epoch (section 12)."""

import math

G, A, B, WORD = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 2**64


def order_key(*values):
    """12.1"""
    k = 0
    for value in values:
        k = ((k + G) ^ value) % WORD
        k = (k ^ k >> 30) * A % WORD
        k = (k ^ k >> 27) * B % WORD
        k ^= k >> 31
    return k


def permute(i, n, k):
    """12.2"""

    def f(x, r, m):
        x = (x + k + r * G) * A % WORD
        x = (x ^ x >> 32) * B % WORD
        return (x >> 32) * m >> 32

    w = math.isqrt(n - 1) + 1
    h = -(-n // w)
    while True:
        high, low = divmod(i, w)
        for r in range(0, 8, 2):
            low = (low + f(high, r, w)) % w
            high = (high + f(low, r + 1, h)) % h
        i = high * w + low
        if i < n:
            return i


def steps(stage_rows, *, batch_size, seed=0, epoch=0, shuffle=True, rank=0, ranks=1, drop=False):
    """The positions that `rank` takes at each step (12.3 and 12.4), with the full shuffle or none."""
    first, batch = 0, batch_size * ranks
    for segment, n in enumerate(filter(None, stage_rows)):
        k = order_key(seed, epoch, 0, segment)
        for start in range(0, n - n % batch if drop else n, batch):
            slots = range(start, min(start + batch, n))
            share, extra = divmod(len(slots), ranks)
            mine = slots[rank * share + min(rank, extra) :][: share + (rank < extra)]
            mine = mine or [slots[rank % len(slots)]]
            yield [first + (permute(slot, n, k) if shuffle else slot) for slot in mine]
        first += n
