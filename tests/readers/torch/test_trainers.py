"""Real training on several ranks: plain torch over gloo, Accelerate, Lightning and transformers."""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import training_runs
from support import COLUMNS, ids, write
from torch.utils.data import DataLoader
from training_runs import EPOCHS, STOP, dataset_of, drawn_of, train

import featcache as fc
from featcache.torch import Examples, collate

KEYS = [key for key in range(101) if key % 7 != 3]
STEPS = 8


def on_ranks(name, ranks, cache, folder, *, torchrun=False):
    """What each rank of one of `training_runs` saw."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    launcher = [
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/{name}.rendezvous"),
    ]
    program = [training_runs.__file__, name, cache, folder, str(port), str(ranks)]
    command = [sys.executable, *(launcher if torchrun else []), *program]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings) as process:
        try:
            assert process.wait(600) == 0
        finally:
            # Unlike a kill, this lets torchrun end its ranks. Forked ranks end with their parent.
            process.terminate()
    del store
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(ranks)]


def joined(runs):
    """The global batches of these ranks' steps."""
    return [list(itertools.chain(*step)) for step in zip(*(run["steps"] for run in runs), strict=True)]


def assert_continues(unbroken, runs, step):
    assert joined(runs) == unbroken["steps"][step:]
    for run in runs:
        np.testing.assert_allclose(run["weights"], unbroken["weights"], atol=1e-5)


@pytest.fixture(scope="module")
def cache(snapshot):
    return Path(snapshot.files[0]).parents[2]


@pytest.fixture(scope="module")
def unbroken(cache):
    return train(dataset_of(cache, 1))


@pytest.fixture(scope="module")
def drawn(cache):
    return train(drawn_of(cache, 1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def begun(cache, folder):
    """Two ranks that have trained for a while and saved a checkpoint."""
    uneven = fc.Cache(folder / "uneven", key="id", columns=COLUMNS)
    for keys in (range(1), range(1, 8), range(8, 58)):
        write(uneven, keys)
    assert len(uneven.merge().files) == 3
    return on_ranks("begin", 2, cache, folder)


def test_the_unbroken_run_sees_each_row_once_an_epoch_in_a_new_order_and_learns(unbroken):
    epochs = [tuple(itertools.chain(*unbroken["steps"][at * STEPS :][:STEPS])) for at in range(EPOCHS)]
    assert [sorted(epoch) for epoch in epochs] == [KEYS] * len(set(epochs)) == [KEYS] * EPOCHS
    assert not np.allclose(unbroken["weights"], training_runs.weights_of(training_runs.model_of()), atol=1e-2)


def test_a_run_stopped_on_two_ranks_and_resumed_on_one_equals_an_unbroken_run(cache, folder, begun, unbroken):
    assert joined(rank["train"] for rank in begun) == unbroken["steps"][:STOP]
    assert_continues(unbroken, [train(dataset_of(cache, 1), load=folder / "checkpoint.pt")], STOP)


@pytest.mark.full
def test_a_run_stopped_on_two_ranks_and_resumed_on_three_equals_an_unbroken_run(cache, folder, begun, unbroken):
    assert_continues(unbroken, on_ranks("resume", 3, cache, folder, torchrun=True), STOP)


def test_a_dataset_made_before_the_process_group_takes_its_rank_even_inside_a_worker(begun, unbroken):
    assert joined({"steps": rank["unasked"]} for rank in begun) == unbroken["steps"][:STEPS]


def test_a_position_restored_before_the_process_group_is_checked_again(begun):
    assert all("global_batch was 6 and is 12" in rank["restored early"] for rank in begun)


def test_a_rank_that_has_had_an_epoch_alone_does_not_go_on_to_the_next(begun):
    assert "rank 1 has not" in begun[0]["drifting"]


def test_one_rank_alone_can_make_datasets(begun):
    assert (begun[0]["alone"], begun[0]["glance"]) == (101, 51)


def test_plans_drawn_for_each_epoch_on_two_ranks_resume_on_one(cache, folder, begun, drawn):
    assert (len(drawn["steps"]), [rank["calls"] for rank in begun]) == (16, [[0, 1]] * 2)
    assert joined(rank["drawn"] for rank in begun) == drawn["steps"][:STOP]
    assert_continues(drawn, [train(drawn_of(cache, 1), load=folder / "drawn.pt")], STOP)


@pytest.mark.parametrize(
    ("case", "message"),
    [("other seed", ": seed is "), ("other plan", ": plan is '"), ("other later plan", ": plan is '")],
)
def test_ranks_that_would_read_different_streams_are_refused(begun, case, message):
    (refusal,) = filter(None, (rank[case] for rank in begun))
    assert message in refusal


@pytest.mark.parametrize("shuffle", ["none", "blocks", "full"])
def test_uneven_row_groups_under_a_skewed_filter_give_both_ranks_len_steps(begun, shuffle):
    runs = [rank[shuffle] for rank in begun]
    assert [(run["length"], len(run["steps"])) for run in runs] == [(3, 3)] * 2
    assert sorted(itertools.chain(*joined(runs))) == [*range(8), *range(9, 58, 9)]


@pytest.mark.full
def test_accelerate_trains_saves_and_resumes_without_sharding_again(cache, tmp_path, unbroken, drawn):
    ranks = on_ranks("accelerate", 2, cache, tmp_path)
    assert joined(rank["whole"] for rank in ranks) == unbroken["steps"]
    assert_continues(
        ranks[0]["whole"] | {"steps": unbroken["steps"]}, [rank["resumed"] for rank in ranks], STOP
    )
    assert joined(rank["drawn"] for rank in ranks) == drawn["steps"]
    assert_continues(
        ranks[0]["drawn"] | {"steps": drawn["steps"]}, [rank["drawn resumed"] for rank in ranks], STOP
    )
    for rank in ranks:
        schedules, falling = rank["schedules"], [1 - step / STEPS for step in range(STEPS)]
        assert (
            schedules["loader first"] == schedules["split, loader first"] == schedules["own steps"] == falling
        )
        for recipe in "usual", "scheduler last", "split", "split, own scheduler":
            assert "Prepare the Loader first" in schedules[recipe]
        assert "Make it a multiple of 2" in rank["odd split"]
        assert rank["tensor parallel"] == unbroken["steps"][:STEPS]
        assert ["would divide them again" in refusal for refusal in rank["refusals"]] == [True] * 3
        assert "without skip_first_batches" in rank["skipping"]
        assert [step for step, synced in enumerate(rank["syncs"], 1) if synced] == [3, 6, STEPS]
        assert rank["devices"] == ["meta", "cpu", "meta"]
    assert joined({"steps": rank["split"]} for rank in ranks) == unbroken["steps"][:STEPS]


@pytest.mark.full
def test_accelerate_on_one_process_may_prepare_a_plain_dataloader(cache, unbroken):
    from accelerate import Accelerator

    loader = Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(dataset_of(cache, 1), batch_size=None))
    assert [keys for _ in range(EPOCHS) for keys in ids(loader)] == unbroken["steps"]


@pytest.mark.full
def test_lightning_trains_validates_and_resumes_from_its_own_checkpoints(cache, tmp_path, unbroken, drawn):
    ranks = on_ranks("lightning", 2, cache, tmp_path)
    whole = [rank["whole"] for rank in ranks]
    assert joined(whole) == unbroken["steps"]
    for start, step in {"step=3": 3, f"step={STOP}": STOP, "step=16": 2 * STEPS, "epoch=0": STEPS}.items():
        assert_continues(whole[0] | {"steps": unbroken["steps"]}, [rank[start] for rank in ranks], step)
    assert [rank["one replica"] for rank in ranks] == [unbroken["steps"][:STEPS]] * 2
    held_out = list(range(3, 101, 7))
    assert sorted(key for run in whole for key in run["validated"][4:]) == sorted(held_out * EPOCHS)
    assert sorted(itertools.chain(*joined({"steps": run["predicted"]} for run in whole))) == held_out

    whole = [rank["drawn None"] for rank in ranks]
    assert joined(whole) == drawn["steps"]
    assert sorted(key for run in whole for key in run["validated"][4:]) == sorted(
        [*range(8), *range(16), *range(24)]
    )
    for start, step in {"step=8": 8, "step=11": 11, "epoch=0": 3, "epoch=1": 11}.items():
        assert_continues(whole[0] | {"steps": drawn["steps"]}, [rank[f"drawn {start}"] for rank in ranks], step)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap", [lambda dataset: dataset, lambda dataset: DataLoader(dataset, batch_size=None)]
)
def test_lightning_may_not_replay_a_datasets_first_epoch(cache, unbroken, wrap):
    import lightning

    class Module(lightning.LightningModule):
        def on_train_epoch_start(self):
            if self.told:
                self.told.set_epoch(self.current_epoch)

        def training_step(self, batch):
            self.steps.append(batch["id"].tolist())

        def configure_optimizers(self):
            return None

    def fit(tell):
        module, dataset = Module(), dataset_of(cache, 1)
        module.steps, module.told = [], dataset if tell else None
        trainer = lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", barebones=True)
        trainer.fit(module, wrap(dataset))
        return module.steps

    assert fit(tell=True) == unbroken["steps"]
    with pytest.raises(fc.PlanError, match="would repeat the batches.*Examples"):
        fit(tell=False)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.full), 1])
def test_the_transformers_trainer_resumes_exactly_and_evaluates_each_example_once(cache, tmp_path, ranks):
    seen = (
        on_ranks("transformers", 2, cache, tmp_path)
        if ranks > 1
        else [training_runs.transformers(cache, tmp_path)]
    )
    whole = joined(rank["whole"] for rank in seen)
    steps = len(whole) // EPOCHS
    epochs = [tuple(itertools.chain(*whole[at * steps :][:steps])) for at in range(EPOCHS)]
    assert [sorted(set(epoch)) for epoch in epochs] == [KEYS] * len(set(epochs)) == [KEYS] * EPOCHS
    assert_continues(seen[0]["whole"] | {"steps": whole}, [rank["resumed"] for rank in seen], STOP)
    for rank in seen:
        assert sorted(rank["whole"]["evaluated"]) == KEYS
        assert ["use featcache.torch.Examples" in refusal for refusal in rank["refusals"]] == [True, True]


@pytest.mark.full
def test_peft_trains_a_language_model_on_ragged_tokens_whose_padding_has_no_loss(tmp_path):
    import peft
    import transformers

    names = {"input_ids": "int32", "attention_mask": "bool", "labels": "uint16"}
    cache = fc.Cache(
        tmp_path / "tokens", key="id", columns={"id": int} | {n: fc.Tensor(d, ["T"]) for n, d in names.items()}
    )
    with cache.writer() as writer:
        for key in range(24):
            tokens = np.arange(1, 4 + key % 9)
            writer.add({"id": key, "input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens})
    examples = Examples(cache.merge())
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora).eval()

    def summed_loss(positions):
        batch = collate(examples.__getitems__(positions))
        return model(**{name: batch[name] for name in names}).loss.item() * int(
            batch["attention_mask"][:, 1:].sum()
        )

    assert summed_loss([0, 8]) == pytest.approx(summed_loss([0]) + summed_loss([8]), rel=1e-5)
    trainer = training_runs.trainer_of(model, tmp_path, examples, learning_rate=0.05, save_strategy="no")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.02
