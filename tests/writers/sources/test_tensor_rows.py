import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from featcache.writers.sources.item_hash import item_hash
from featcache.writers.sources.tensor_rows import TensorRows

IMAGES = torch.arange(20 * 24.0).reshape(20, 2, 3, 4)
MIXED = TensorDataset(IMAGES.permute(0, 3, 1, 2).half(), torch.arange(20), torch.arange(20) % 3 == 0)


@pytest.mark.parametrize(
    "dataset",
    [
        IMAGES,
        IMAGES[:, 0, 0, 0],
        TensorDataset(IMAGES),
        MIXED,
        Subset(Subset(MIXED, range(19, 3, -1)), [-1, 4, 2, 0]),
    ],
)
@pytest.mark.parametrize("indices", [[3, 0, 1], [2]])
def test_rows_that_are_taken_together_have_the_batch_and_the_stamps_of_the_items(dataset, indices):
    rows, items = TensorRows.of(dataset), [dataset[index] for index in indices]
    parts = rows.take(indices)
    torch.testing.assert_close(rows.collated(parts), default_collate(items), rtol=0, atol=0)
    assert type(rows.collated(parts)) is type(default_collate(items))
    assert rows.hashes(parts).tolist() == list(map(item_hash, items))


class Scaled(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] / 255


@pytest.mark.parametrize(
    "dataset",
    [
        Subset(Scaled(IMAGES), [0]),
        IMAGES.bfloat16(),
        IMAGES.clone().requires_grad_(),
        IMAGES.to_sparse(),
        torch.zeros(3, 10_000),
        Subset(IMAGES, [0, 20]),
        [IMAGES[0]],
    ],
)
def test_other_datasets_are_read_item_by_item(dataset):
    assert TensorRows.of(dataset) is None
