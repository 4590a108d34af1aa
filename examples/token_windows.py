"""Next-token windows that never cross a sentence, and the proof that they hold every token pair once.

    python examples/token_windows.py
    python examples/token_windows.py --workers 2 --text book.txt notes.txt

Only --workers needs torch. The text is by default the Python language reference; the reports go to OUT/reports.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import sample_data
from tokenizers import Tokenizer

import featcache as fc

IGNORED = -100
# The pad id cannot stand in for a mask, since it also ends a sentence. Few lengths keep a compiled model fast.
BATCHES = {"batch_size": 32, "shuffle": "full", "masks": True, "pad_to": 8}
SPLITS = ("train", "validation", "test")
# A sentence of T tokens has T - 1 pairs. The labels are the same span, one token later.
WINDOWS = """
    SELECT sentence, source, start, stop, stop - start AS length, start + 1 AS label_start, stop + 1 AS label_stop
    FROM sentences, windows(T - 1, $context, $context, tail := true)
    WHERE split = $split ORDER BY sentence, start"""
# The sentences whose windows, laid end to end, are not exactly their pairs.
UNCOVERED = """
    SELECT sentence FROM (FROM sentences WHERE split = $split) FULL JOIN w USING (sentence)
    GROUP BY sentence, T
    HAVING flatten(list(range(start, stop) ORDER BY start)) IS DISTINCT FROM range(T - 1)"""


def build(out, texts, tokenizer):
    end = tokenizer.token_to_id("<|endoftext|>")
    cache = fc.Cache.under(
        out,
        key="sentence",
        columns={"sentence": str, "source": str, "split": str, "tokens": fc.Tensor("uint16", ["T"])},
        partition_by="split",
        identity={"tokenizer": fc.fingerprint(tokenizer.to_str())},
        metadata={"bos_id": end, "eos_id": end, "pad_id": end},
    )
    rows = [
        {"sentence": f"{source}:{number:06}", "source": source, "text": sentence}
        for source, text in texts.items()
        for number, sentence in enumerate(sample_data.sentences(text))
    ]
    # Split by the text, so that a sentence which occurs twice is not on both sides.
    todo = fc.query(
        """SELECT *, CASE WHEN rand(0, text) < 0.8 THEN 'train'
                          WHEN rand(0, text) < 0.9 THEN 'validation' ELSE 'test' END AS split FROM rows""",
        tables={"rows": rows},
    )

    def tokenize(items):
        encodings = tokenizer.encode_batch([item["text"] for item in items])
        return {"tokens": [np.array([end, *encoding.ids, end], np.uint16) for encoding in encodings]}

    return cache.build(todo, tokenize, batch_size=1024, stamp="text", prune=True).snapshot


def windows(snapshot, split, context):
    pad = snapshot.metadata["pad_id"]
    return fc.plan(
        WINDOWS,
        tables={"sentences": snapshot},
        fetch={
            "inputs": fc.Fetch("sentences", "tokens", span=("start", "stop"), dtype="int64", pad=pad),
            "labels": fc.Fetch(
                "sentences", "tokens", span=("label_start", "label_stop"), dtype="int64", pad=IGNORED
            ),
        },
        require="length BETWEEN 1 AND $context",
        params={"split": split, "context": context},
    )


def check_structure(snapshot, plan, split):
    """Over all windows, which no sample can do. It reads lengths, and no tokens."""
    wrong = fc.query(UNCOVERED, tables={"sentences": snapshot, "w": plan}, params={"split": split})["sentence"]
    if len(wrong):
        sys.exit(f"The windows of {len(wrong)} sentences, like {wrong[0]}, skip or repeat a pair.")
    print(f"{split}: {len(plan):,} windows hold every token pair once")


def check_long_sentences(snapshot, plan):
    """The windows of the longest sentences, joined again, are those sentences."""
    longest = (
        "SELECT sentence, list(_position ORDER BY start) AS at FROM w GROUP BY 1 ORDER BY count(*) DESC, 1"
    )
    for row in fc.query(f"{longest} LIMIT 8", tables={"w": plan}).to_pylist():
        tokens = snapshot.get(row["sentence"])["tokens"]
        parts = [plan[at] for at in row["at"]]
        for name, whole in {"inputs": tokens[:-1], "labels": tokens[1:]}.items():
            if not np.array_equal(np.concatenate([part[name] for part in parts]), whole):
                sys.exit(f"The {name} of {row['sentence']} differ from the sentence.")


def check_backward(plan, vocabulary):
    """One batch through a tiny model, on CUDA where there is one."""
    import torch

    from featcache.torch import Dataset

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Embedding(vocabulary, 8), torch.nn.Linear(8, vocabulary)).to(device)
    batch = next(iter(Dataset(plan, batch_size=8)))
    loss = torch.nn.functional.cross_entropy(model(batch["inputs"].to(device)).mT, batch["labels"].to(device))
    loss.backward()
    if not all(weight.grad.isfinite().all() for weight in model.parameters()):
        sys.exit("The gradients are not finite.")
    print(f"  forward and backward on {device}: loss {loss.item():.2f}")


def main(args):
    reports = {split: args.out / "reports" / f"{split}.json" for split in ("train", "validation")}
    for report in reports.values():
        report.unlink(missing_ok=True)  # Whatever fails below, no earlier success is left standing.
    texts = {str(file): file.read_text("utf-8-sig") for file in args.text} or sample_data.prose(args.sections)
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    snapshot = build(args.out / "sentences", texts, tokenizer)
    for split in SPLITS:
        plan = windows(snapshot, split, args.context)
        check_structure(snapshot, plan, split)
        if split == "test":  # Its tokens stay unseen.
            continue
        check_long_sentences(snapshot, plan)
        if args.workers and split == "train":
            check_backward(plan, tokenizer.get_vocab_size())
        # First, last and random windows, then batches from spawned workers, against pyarrow's reading of the files.
        found = plan.check(report=reports[split], num_workers=args.workers, **BATCHES)
        print(f"  {found['throughput']['examples_per_second']:,.0f} windows a second; see {reports[split]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/token_windows"))
    parser.add_argument("--text", type=Path, nargs="+", default=[], help="UTF-8 files")
    parser.add_argument("--sections", type=int, default=80, help="how much of the default text")
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0, help="loader processes for the self-check")
    main(parser.parse_args())
