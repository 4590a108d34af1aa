"""Pre-train a language model on packed documents, in weighted mixtures that change from stage to stage.

    python examples/packed_mixtures.py

The tokens here are the bytes of the text, with an end mark. token_windows.py shows a real tokenizer.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import sample_data

import featcache as fc

END = 256
STAGES = {"main": {"prose": 0.7, "code": 0.3}, "anneal": {"prose": 0.2, "code": 0.8}}
# Documents in a shuffled order, end to end, cut into rows. `lengths` are the pieces of a row, for attention masks.
PACK = """
    WITH chosen AS (SELECT document, T FROM documents WHERE corpus = $corpus ORDER BY rand(0, document))
    SELECT ids, starts, stops, list_transform(stops, lambda stop, n: stop - starts[n]) AS lengths
    FROM pack(chosen, document, T, $context)"""


def build(out, corpora):
    todo = [
        {"document": f"{corpus}/{name}", "corpus": corpus, "text": text}
        for corpus, texts in corpora.items()
        for name, text in texts.items()
    ]
    columns = {"document": str, "corpus": str, "tokens": fc.Tensor("uint16", ["T"])}
    cache = fc.Cache(out, key="document", columns=columns, partition_by="corpus", identity={"end": END})
    return cache.build(todo, tokenize, stamp="text", prune=True).snapshot


def tokenize(items):
    return {"tokens": [np.array([*item["text"].encode(), END], np.uint16) for item in items]}


def schedule(snapshot, context, rows):
    tokens = fc.Fetch("documents", "tokens", on="ids", span=("starts", "stops"), concat=True, dtype="int64")
    options = {"tables": {"documents": snapshot}, "fetch": {"tokens": tokens}}
    packed = {
        name: fc.plan(PACK, params={"corpus": name, "context": context}, **options) for name in STAGES["main"]
    }
    stages = {}
    before = None
    for stage, weights in STAGES.items():
        # With `start`, each corpus goes on where the stage before left it.
        weighted = {name: (packed[name], weight) for name, weight in weights.items()}
        stages[stage] = before = fc.mix(weighted, rows=rows, seed=0, start=before)
    return fc.stages(stages)


def main(args):
    corpora = {"prose": sample_data.prose(args.documents), "code": sample_data.code(args.documents)}
    plan = schedule(build(args.out / "documents", corpora), args.context, args.rows)
    shares = "SELECT _stage, _source, count(*) AS n FROM p GROUP BY ALL ORDER BY min(_position)"
    for row in fc.query(shares, tables={"p": plan}).to_pylist():
        print("{_stage}: {n} rows of {_source}".format(**row))

    # Stop one process after three steps, and go on as the first of two with the same global batch.
    batches = plan.batches(batch_size=8)
    for step, _ in enumerate(batches, 1):
        if step == 3:
            break
    checkpoint = json.dumps(batches.state_dict())
    batches = plan.batches(batch_size=4, rank=0, world_size=2)
    batches.load_state_dict(json.loads(checkpoint))
    batch = next(iter(batches))
    print(f"resumed at row {batch['_position'][0]}: tokens {batch['tokens'].shape}, pieces {batch['lengths']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/packed_mixtures"))
    parser.add_argument("--documents", type=int, default=70, help="of each corpus")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=200, help="in each stage")
    main(parser.parse_args())
