"""Lightning's ways of setting up, combining and repeating loaders, in one process."""

import lightning
import numpy as np
import pytest
import torch
from support import ids
from torch.utils.data import DataLoader

import featcache as fc
from featcache.torch import Dataset, Loader

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore", "error:set_epoch")]


class Noting(lightning.LightningModule):
    def __init__(self, asks_for_steps):
        super().__init__()
        self.head, self.seen, self.asks_for_steps = torch.nn.Linear(4, 1), [], asks_for_steps

    def training_step(self, batch):
        batch = batch.get("short", batch)
        self.seen += ids([batch])
        return self.head(batch["pooled"].float()).mean()

    def configure_optimizers(self):
        assert not self.asks_for_steps or self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loaders, folder, start=None, asks_for_steps=False, kind=Noting, every=None, **options):
    every = every or {"every_n_train_steps": 1}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **every)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"enable_checkpointing": False} if start else {"callbacks": [saver]}
    module = kind(asks_for_steps)
    trainer = lightning.Trainer(accelerator="cpu", **quiet, **saving, **{"max_epochs": 2} | options)
    trainer.fit(module, loaders, ckpt_path=start and folder / f"step={start}.ckpt")
    return module.seen


def shuffled(snapshot, rows):
    return Loader(Dataset(snapshot, where=f"id < {rows}", batch_size=4, shuffle="full"))


def test_a_module_that_asks_for_its_steps_resumes_on_the_same_batches(snapshot, tmp_path):
    whole = fit(shuffled(snapshot, 20), tmp_path, asks_for_steps=True)
    for step in 2, 5, 7:
        assert fit(shuffled(snapshot, 20), tmp_path, step, asks_for_steps=True) == whole[step:]


def test_a_short_loader_beside_a_long_one_never_repeats_an_order_and_resumes(snapshot, tmp_path):
    def loaders():
        return {"short": shuffled(snapshot, 12), "long": shuffled(snapshot, 36)}

    whole = fit(loaders(), tmp_path)
    laps = [[*whole[at], *whole[at + 1], *whole[at + 2]] for at in range(0, 18, 3)]
    assert (
        [sorted(lap) for lap in laps] == [list(range(12))] * len(set(map(tuple, laps))) == [list(range(12))] * 6
    )
    for step in 3, 7, 9, 13:
        assert fit(loaders(), tmp_path, step) == whole[step:]


def test_overfitting_has_the_same_batches_in_each_epoch(snapshot, tmp_path):
    whole = fit(shuffled(snapshot, 40), tmp_path, overfit_batches=3)
    assert whole == ids(shuffled(snapshot, 40))[:3] * 2
    for step in 3, 4:
        assert fit(shuffled(snapshot, 40), tmp_path, step, overfit_batches=3) == whole[step:]


def test_fabrics_count_of_loops_does_not_undo_a_restored_position(snapshot):
    unbroken, loader = shuffled(snapshot, 20), shuffled(snapshot, 20)
    epochs = [ids(unbroken) for _ in range(3)]
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "step": 2})
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert [ids(wrapped), ids(wrapped)] == [epochs[1][2:], epochs[2]]


def drawn(snapshot):
    """Epochs of 3, 5 and 2 steps."""
    plan = snapshot.plan()
    return Dataset(
        lambda epoch: plan.select(np.arange([12, 20, 8][epoch]) + epoch), batch_size=4, shuffle="full"
    )


@pytest.mark.parametrize("asks_for_steps", [False, True])
def test_epochs_of_different_lengths_are_whole_and_resume(snapshot, tmp_path, asks_for_steps):
    options = {"asks_for_steps": asks_for_steps, "max_epochs": 3}
    unbroken = Loader(drawn(snapshot))
    whole = [keys for _ in range(3) for keys in ids(unbroken)]
    assert fit(Loader(drawn(snapshot)), tmp_path, **options) == whole
    for step in 2, 5, 8:
        assert fit(Loader(drawn(snapshot)), tmp_path, step, **options) == whole[step:]

    class FromItsHook(Noting):
        def train_dataloader(self):
            return Loader(drawn(snapshot))

    assert fit(None, tmp_path, 2, kind=FromItsHook, **options) == whole[2:]

    assert fit(Loader(drawn(snapshot)), tmp_path, 3, **options) == whole[3:]


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": None, "max_steps": 9}])
@pytest.mark.parametrize("varying", [False, True])
def test_a_checkpoint_from_the_end_of_an_epoch_goes_on_with_the_next(snapshot, tmp_path, limit, varying):
    def loader():
        return Loader(drawn(snapshot)) if varying else shuffled(snapshot, 12)

    whole = fit(loader(), tmp_path, every={"every_n_epochs": 1}, **limit)
    assert fit(loader(), tmp_path, 3, **limit) == whole[3:]


def test_an_epoch_that_lightning_would_cut_short_is_refused(snapshot, tmp_path):
    with pytest.raises(fc.PlanError, match="Epoch 1 has 5 steps.*reload_dataloaders_every_n_epochs=1"):
        fit(Loader(drawn(snapshot)), tmp_path, reload_dataloaders_every_n_epochs=2)

    class Telling(Noting):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    with pytest.raises(fc.PlanError, match="would cut this one.*featcache.torch.Loader"):
        fit(DataLoader(drawn(snapshot), None), tmp_path, kind=Telling)


def test_a_bare_dataset_that_lightning_would_not_restore_is_refused(snapshot, tmp_path):
    whole = fit(shuffled(snapshot, 20).dataset, tmp_path, max_epochs=1)
    assert fit(shuffled(snapshot, 20).dataset, tmp_path, 2, max_epochs=1) == whole[2:]
    with pytest.raises(fc.PlanError, match="After estimated_stepping_batches"):
        fit(shuffled(snapshot, 20).dataset, tmp_path, 2, asks_for_steps=True)


def test_a_lightning_that_lacks_a_private_name_is_refused(snapshot, tmp_path, monkeypatch):
    fit(shuffled(snapshot, 20), tmp_path)
    loop = lightning.pytorch.loops._FitLoop
    set_up = loop.setup_data

    def set_up_and_rename(self):
        set_up(self)
        vars(self).pop("_combined_loader_states_to_load", None)

    monkeypatch.setattr(loop, "setup_data", set_up_and_rename)
    with pytest.raises(fc.PlanError, match="has no _FitLoop._combined_loader_states_to_load"):
        fit(shuffled(snapshot, 20), tmp_path, 2)
