"""Programs that the tests run on several ranks: `training_runs.py NAME CACHE FOLDER PORT RANKS`.

Each does several things, since starting one is slow, and leaves what it saw in FOLDER/NAME-RANK.json. Unless torchrun
has started it, the program forks its ranks itself, so that the libraries are imported only once.
"""

import datetime
import importlib
import itertools
import json
import os
import sys
import unittest.mock
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import featcache as fc
from featcache.torch import Dataset, Examples, Loader, collate

GLOBAL_BATCH, EPOCHS, STOP = 12, 3, 11
WHERE = "id % 7 != 3"


def dataset_of(cache, ranks, **options):
    return Dataset(cache, where=WHERE, batch_size=GLOBAL_BATCH // ranks, shuffle="full", seed=4, **options)


def drawn_of(cache, ranks, calls=None):
    """Epochs of 3, 8 and 5 steps."""
    plan = fc.open(cache).plan(where=WHERE)

    def draw(epoch):
        if calls is not None:
            calls.append(epoch)
        return plan.select(np.random.default_rng(epoch).integers(0, len(plan), [30, 90, 60][epoch]))

    return Dataset(draw, batch_size=GLOBAL_BATCH // ranks, shuffle="full")


def own_keys(batch):
    return batch["id"][~batch["_repeat"]].tolist()


def model_of():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def loss_of(model, batch, ranks):
    """Summed, so that the ranks' mean gradient does not depend on how a short step is divided."""
    errors = model(batch["pooled"].float() / 100)[:, 0] - batch["frames_shape"][:, 0] / 20
    return (errors.square() * ~batch["_repeat"]).sum() * ranks / GLOBAL_BATCH


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def refusal(job):
    try:
        job()
    except fc.PlanError as error:
        return str(error)
    return None


def train(dataset, ranks=1, *, load=None, save=None, **workers):
    """Train to the end, or until step STOP if there is a place to `save`."""
    model, loader, steps = model_of(), Loader(dataset, **workers), []
    if load:
        checkpoint = torch.load(load)
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    passes = itertools.chain(*[loader] * (EPOCHS - loader.state_dict()["epoch"]))
    for batch in itertools.islice(passes, STOP if save else None):
        loss_of(wrapped, batch, ranks).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
        steps.append(own_keys(batch))
    if save and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, save)
    return {"steps": steps, "weights": weights_of(model)}


def begin(cache, folder):
    early, unasked = dataset_of(cache, 2), dataset_of(cache, 2)
    restored_early = Loader(dataset_of(cache, 2))
    restored_early.load_state_dict(restored_early.state_dict() | {"step": 1})
    drawn_early = drawn_of(cache, 2, calls := [])
    dist.init_process_group("gloo")
    rank, seen = dist.get_rank(), {}
    if rank == 0:
        seen["alone"] = sum(len(batch["id"]) for batch in Dataset(cache, batch_size=50, rank=0, world_size=1))
        seen["glance"] = len(Dataset(cache, batch_size=1))
    seen["train"] = train(early, 2, save=folder / "checkpoint.pt", num_workers=2)
    seen["unasked"] = [own_keys(batch) for batch in DataLoader(unasked, batch_size=None, num_workers=1)]
    seen["restored early"] = refusal(lambda: len(restored_early))
    seen["other seed"] = refusal(lambda: Dataset(cache, batch_size=2, seed=rank))
    seen["other plan"] = refusal(lambda: Dataset(cache, batch_size=2, where=f"id > {rank}"))
    plans = Loader(Dataset(lambda epoch: fc.open(cache).plan(where=f"id > {rank * epoch}"), batch_size=2))
    seen["other later plan"] = refusal(lambda: plans.set_epoch(1))
    seen["drawn"] = train(drawn_early, 2, save=folder / "drawn.pt", num_workers=1, persistent_workers=True)
    seen["calls"] = calls
    alone = Loader(dataset_of(cache, 2))
    if rank == 0:
        list(alone)
        with unittest.mock.patch("featcache.readers.torch.ranks.WAIT", datetime.timedelta(seconds=0.2)):
            seen["drifting"] = refusal(lambda: dist.barrier() or next(iter(alone)))
    else:
        dist.barrier()
    for shuffle in ("none", "blocks", "full"):
        loader = Loader(Dataset(folder / "uneven", where="id < 8 OR id % 9 = 0", batch_size=3, shuffle=shuffle))
        # A rank with a step too many would wait here for ever.
        steps = [dist.barrier() or own_keys(batch) for batch in loader]
        seen[shuffle] = {"length": len(loader), "steps": steps}
    return seen


def resume(cache, folder):
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    return train(dataset_of(cache, ranks), ranks, load=folder / "checkpoint.pt", num_workers=1)


def accelerate(cache, folder):
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

    def run(load, source=dataset_of):
        dataset, model = source(cache, 2), model_of()
        accelerator = Accelerator(cpu=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        model, optimizer, loader = accelerator.prepare(model, optimizer, Loader(dataset, num_workers=2))
        steps = []
        if load:
            accelerator.load_state(folder / "accelerate")
        for _ in range(loader.state_dict()["epoch"], EPOCHS):
            for batch in loader:
                accelerator.backward(loss_of(model, batch, 2))
                optimizer.step()
                optimizer.zero_grad()
                steps.append(own_keys(batch))
                if len(steps) == STOP and not load:
                    accelerator.save_state(folder / "accelerate")
        return {"steps": steps, "weights": weights_of(model)}

    seen = {"whole": run(False), "resumed": run(True), "refusals": []}
    seen |= {"drawn": run(False, drawn_of), "drawn resumed": run(True, drawn_of)}

    def schedule(recipe):
        """The learning rates of one epoch, or the refusal."""
        config = DataLoaderConfiguration(split_batches="split" in recipe)
        accelerator = Accelerator(
            cpu=True, step_scheduler_with_optimizer=recipe != "own steps", dataloader_config=config
        )
        loader = Loader(dataset_of(cache, 1 if "split" in recipe else 2))
        validation = Loader(dataset_of(cache, 2))
        optimizer = torch.optim.SGD(model_of().parameters(), 1.0)
        rates = []
        if recipe == "loader first":
            len(validation)
        if "loader first" in recipe:
            total = len(accelerator.prepare(loader)) * (1 if "split" in recipe else 2)
        else:
            total = len(loader)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
        try:
            if recipe == "scheduler last":
                len(accelerator.prepare(loader))
                optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
            elif recipe == "split, own scheduler":
                optimizer, loader = accelerator.prepare(optimizer, loader)
            else:
                optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
            for _ in loader:
                rates += scheduler.get_last_lr()
                optimizer.step()
                scheduler.step()
            list(accelerator.prepare(validation))
        except fc.PlanError as error:
            return str(error)
        return rates

    recipes = ["usual", "scheduler last", "split", "split, own scheduler"]
    recipes += ["loader first", "split, loader first", "own steps"]
    seen["schedules"] = {name: schedule(name) for name in recipes}
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    seen["split"] = [own_keys(batch) for batch in splitting.prepare(Loader(dataset_of(cache, 1)))]
    seen["odd split"] = refusal(lambda: len(splitting.prepare(Loader(Dataset(cache, batch_size=3)))))
    for dispatch in (None, True, False):
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch)
        )
        plain = accelerator.prepare(DataLoader(dataset_of(cache, 2), batch_size=None))
        seen["refusals"].append(refusal(lambda: next(iter(plain))))  # noqa: B023

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, loader = accelerator.prepare(model_of(), Loader(dataset_of(cache, 2)))
    seen["skipping"], seen["syncs"] = refusal(lambda: skip_first_batches(loader, 2)), []
    for _ in loader:
        with accelerator.accumulate(model):
            seen["syncs"].append(accelerator.sync_gradients)
    accelerator.state.device = torch.device("meta")
    staying = accelerator.prepare(Loader(dataset_of(cache, 2)), device_placement=[False])
    moving = accelerator.prepare_data_loader(Loader(dataset_of(cache, 2)))
    seen["devices"] = [next(iter(one))["frames"].device.type for one in (loader, staying, moving)]
    accelerator.state.device = torch.device("cpu")
    accelerator.state.device_mesh = dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    seen["tensor parallel"] = [
        own_keys(b) for b in accelerator.prepare_data_loader(Loader(dataset_of(cache, 1)))
    ]
    return seen


def lightning(cache, folder):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.steps, self.validated = model_of(), [], []

        def training_step(self, batch):
            self.steps.append(own_keys(batch))
            return loss_of(self.model, batch, 2)

        def validation_step(self, batch):
            self.validated += own_keys(batch)

        def predict_step(self, batch):
            return own_keys(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def run(start=None, source=dataset_of):
        loader = Loader(source(cache, 2), num_workers=2, persistent_workers=True)
        validation = Loader(Dataset(cache, where=f"NOT ({WHERE})", batch_size=4))
        if source is drawn_of:
            validation = Loader(Dataset(lambda e: fc.open(cache).plan(where=f"id < {8 + 8 * e}"), batch_size=4))
        saving = [
            pl.pytorch.callbacks.ModelCheckpoint(folder / source.__name__, name, save_top_k=-1, **when)
            for name, when in [("{step}", {"every_n_train_steps": 1}), ("{epoch}", {"every_n_epochs": 1})]
        ]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=EPOCHS,
            num_sanity_val_steps=1,
            callbacks=[] if start else saving,
            enable_checkpointing=not start,
            **quiet,
        )
        module = Module()
        trainer.fit(module, loader, validation, ckpt_path=start and folder / source.__name__ / f"{start}.ckpt")
        seen = {"steps": module.steps, "weights": weights_of(module), "validated": module.validated}
        return seen | {"predicted": trainer.predict(module, validation)}

    starts = ("step=3", f"step={STOP}", "step=16", "epoch=0")
    seen = {"whole": run()} | {start: run(start) for start in starts}

    class OneReplica(pl.pytorch.strategies.DDPStrategy):
        """It divides the data as a strategy does whose ranks all hold parts of one model."""

        distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}  # noqa: RUF012

    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=OneReplica(), max_epochs=1, barebones=True)
    trainer.fit(module := Module(), Loader(dataset_of(cache, 1)))
    seen["one replica"] = module.steps
    starts = (None, "step=8", "step=11", "epoch=0", "epoch=1")
    return seen | {f"drawn {start}": run(start, drawn_of) for start in starts}


class Head(torch.nn.Module):
    """It takes only some of the cache's columns, and notes the keys of each training step."""

    def __init__(self):
        super().__init__()
        self.model, self.steps = model_of(), []

    def forward(self, id, pooled, frames_mask, labels):
        if self.training:
            self.steps.append(id.tolist())
        errors = self.model(pooled.float() / 100)[:, 0] - frames_mask.sum(1) / 20
        return {"loss": errors.square().mean(), "logits": id}


def trainer_of(model, folder, data, metrics=None, **arguments):
    import transformers

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=6, **quiet | arguments)
    return transformers.Trainer(model, arguments, collate, data, data, compute_metrics=metrics)


def transformers(cache, folder):
    """On any number of ranks."""
    plan = fc.plan(f"SELECT *, id AS labels FROM c WHERE {WHERE}", tables={"c": fc.open(cache)})
    options = {"num_train_epochs": EPOCHS, "save_steps": STOP, "learning_rate": 0.01}

    def run(start=None, **more):
        head, evaluated = Head(), []
        trainer = trainer_of(
            head,
            folder / ("resumed" if start else "whole"),
            Examples(plan, masks=True),
            lambda found: evaluated.extend(found.predictions.tolist()) or {},
            **options | more,
        )
        trainer.train(start and str(folder / "whole" / f"checkpoint-{start}"))
        trainer.evaluate()
        trainer.accelerator.wait_for_everyone()
        return {"steps": head.steps, "weights": weights_of(head), "evaluated": evaluated}

    iterable = trainer_of(Head(), folder / "iterable", Dataset(plan, batch_size=4, shuffle="full"))
    seen = {"whole": run(), "resumed": run(STOP, dataloader_num_workers=1)}
    return seen | {"refusals": [refusal(iterable.train), refusal(iterable.evaluate)]}


def run_rank(name, cache, folder, port):
    # The test holds the store, on loopback. One that torch made would listen on every interface.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="True")
    result = globals()[name](cache, Path(folder))
    Path(folder, f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def run_forked_rank(rank, ranks, *arguments):
    """With the variables that torchrun would set."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(GROUP_RANK="0", TORCHELASTIC_RUN_ID="test", TORCHELASTIC_RESTART_COUNT="0")
    run_rank(*arguments)


if __name__ == "__main__":
    *arguments, ranks = sys.argv[1:]
    if "RANK" in os.environ:
        run_rank(*arguments)
    else:
        if arguments[0] in ("accelerate", "lightning", "transformers"):
            importlib.import_module(arguments[0].replace("transformers", "transformers.trainer"))
        torch.multiprocessing.start_processes(
            run_forked_rank, (ranks, *arguments), int(ranks), start_method="fork"
        )
