"""Block shuffling keeps each loader worker's reads together, so that a bucket sends each byte once."""

import numpy as np
import pytest

from featcache.readers.batches.order import Order
from featcache.readers.batches.segments import Segments


def order_of(rows, batch, block):
    layout = Segments(np.array([0, rows]), np.array([batch]), np.array([0]), np.array([0]), None)
    return Order(layout, "blocks", True, block, seed=1, epoch=2)


@pytest.mark.parametrize("block", [1, 3, 8, 13, 42])
def test_blocks_of_any_length_give_each_row_once(block):
    order = order_of(20_011, 64, block)
    assert sorted(order.deal(np.arange(len(order)), 0, 1).indexes) == list(range(20_011))


@pytest.mark.parametrize("workers", [2, 4, 8])
def test_a_worker_reads_one_stretch_of_each_block(workers):
    order = order_of(64 * 43 * 10, 64, 43)
    for worker in range(workers):
        rows = np.sort(order.deal(np.arange(43, 86)[worker::workers], 0, 1).indexes)
        assert np.count_nonzero(np.diff(rows) > 1) <= 64
