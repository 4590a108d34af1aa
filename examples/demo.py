"""Encode text once with a frozen encoder, query the result, and train a classifier from it.

    make demo                    docstrings of Python's standard library, labelled by package
    make demo INPUT=file.csv     your own text and labels

Read `main` from top to bottom. Run it twice: the second run encodes nothing.
"""

import argparse
import ast
import functools
import shlex
import sys
import sysconfig
import unicodedata
from collections import Counter
from pathlib import Path

import duckdb
import torch

import featcache as fc
from featcache.torch import Dataset, Loader

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH = 384
MAX_TOKENS = 128
PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml"]


def main(args):
    print("1. Read the text")
    # A table of id, text and label. The id is a hash of the text, so one edited row costs one encode.
    rows = labelled_text(args.input or docstrings(), args.text, args.label)

    print("\n2. Encode what is not cached yet")
    # The identity is whatever decides the values. Change it and `under` starts another cache beside this one.
    cache = fc.Cache.under(
        args.out / (args.input.stem if args.input else "docstrings"),
        key="id",
        columns={
            "id": str,
            "text": str,
            "pooled": fc.Tensor("float16", [WIDTH]),
            "tokens": fc.Tensor("float16", ["T", WIDTH]),  # T differs by row, and becomes a column of its own.
        },
        identity={"model": MODEL, "max_tokens": MAX_TOKENS, "code": fc.fingerprint(encode)},
    )
    # Interrupt this and it goes on where it stopped. Start it in several shells and they share the work.
    todo = fc.query("SELECT DISTINCT id, text FROM rows ORDER BY length(text), id", tables={"rows": rows})
    report = cache.build(todo, encode, batch_size=32, prune=True)
    snapshot = report.snapshot
    print(f"   encoded {report.encoded:,}, reused {report.reused:,}, in {cache.path}")

    print("\n3. Query the Parquet files with plain DuckDB: the texts nearest to one of middling length")
    nearest = """
        WITH features AS (FROM read_parquet($files)),
             one AS (SELECT pooled FROM features ORDER BY abs(T - 20), id LIMIT 1)
        SELECT list_cosine_similarity(features.pooled, one.pooled) AS similarity, T, text
        FROM features, one ORDER BY similarity DESC, id LIMIT 5"""
    for similarity, length, text in duckdb.execute(nearest, {"files": snapshot.files}).fetchall():
        print(f"   {similarity:.2f}  {length:3} tokens  {text[:72]!r}")

    print("\n4. Order a curriculum in SQL, from short to long")
    # The labels are joined in, not cached, so correcting one costs nothing. A plan copies no tensors.
    curriculum = """
        SELECT dense_rank() OVER (ORDER BY label) - 1 AS class, pooled, tokens, T, id
        FROM features JOIN rows USING (id)
        QUALIFY (dense_rank() OVER (PARTITION BY label ORDER BY rand(0, id)) % 5 = 2) = $held_out
        ORDER BY T, id"""
    train, test = (
        fc.plan(curriculum, tables={"features": snapshot, "rows": rows}, params={"held_out": held_out})
        for held_out in (False, True)
    )
    batches = train.batches(batch_size=32)
    print(f"   {len(train):,} examples to train on, {len(test):,} held out")
    print(
        f"   tokens in the first batch: {batches[0]['tokens'].shape}, in the last: {batches[-1]['tokens'].shape}"
    )

    print("\n5. Train a linear probe from the stream: the curriculum first, then shuffled epochs")
    counts = fc.query("SELECT class, count(*) FROM p GROUP BY 1 ORDER BY 2 DESC, 1", tables={"p": train})
    torch.manual_seed(0)
    probe = torch.nn.Linear(WIDTH, len(counts))
    optimizer = torch.optim.Adam(probe.parameters(), lr=0.03)
    for epoch in range(6):
        loader = Loader(Dataset(train, batch_size=32, shuffle="full" if epoch else "none", seed=0))
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(probe(batch["pooled"].float()), batch["class"]).backward()
            optimizer.step()

    right = majority = 0
    for batch in Loader(Dataset(test, batch_size=256)):
        right += int((probe(batch["pooled"].float()).argmax(1) == batch["class"]).sum())
        majority += int((batch["class"] == counts["class"][0].as_py()).sum())
    print(f"   held-out accuracy {right / len(test):.1%}, majority baseline {majority / len(test):.1%}")


def encode(items):
    """Rows of the work list in, a dict of columns out. The cache takes `id` and `text` from the work list."""
    tokenizer, model = encoder()
    texts = [item["text"] for item in items]
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    with torch.inference_mode():
        states = model(**inputs.to(model.device)).last_hidden_state
    tokens = [state[mask.bool()] for state, mask in zip(states, inputs["attention_mask"], strict=True)]
    pooled = torch.nn.functional.normalize(torch.stack([state.mean(0) for state in tokens]))
    return {"pooled": pooled.half(), "tokens": [state.half() for state in tokens]}


@functools.cache
def encoder():
    """Loaded on first use, so a run with nothing to encode needs neither the model nor a network."""
    from transformers import AutoModel, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).to(device).eval()


# The rest finds the text and its labels.


def docstrings():
    rows = []
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if "test" in file.parent.parts[-2:]:
                continue
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    rows += [{"text": text, "label": package}] if (text := ast.get_docstring(node)) else []
    return rows


def labelled_text(source, text=None, label=None):
    """The id, text and label of each row of a file or table that has both."""
    # fc.query reads CSV as people save it, and warns where a file can be read in two ways.
    table = fc.query("SELECT COLUMNS(*)::VARCHAR FROM input", tables={"input": source})
    text, label = find_columns(table, source, text, label)
    # "Sport", "sport " and "sport." are one label.
    texts = tidy(table[text])
    labels = [cell.casefold().rstrip(".") for cell in tidy(table[label])]
    if label.casefold() in labels:
        sys.exit(f'{source} starts with data, not names. Add a first line that has "text" and "label".')
    rows = fc.query(
        "SELECT md5(text) AS id, text, label FROM input WHERE text <> '' AND label <> ''",
        tables={"input": {"text": texts, "label": labels}},
    )
    sizes = Counter(pair[1] for pair in set(zip(texts, labels, strict=True)) if all(pair))
    print(f"   {len(rows):,} texts from column {text!r}, with {len(sizes):,} labels from column {label!r}")
    if len(rows) < len(table):
        print(f"   left out for lack of a text or a label: {len(table) - len(rows):,} of {len(table):,} rows")
    if sum(size > 1 for size in sizes.values()) < 2:
        sys.exit(f"{source} needs at least two labels in {label!r}, each with two different texts in {text!r}.")
    return rows


def tidy(column):
    return [" ".join(unicodedata.normalize("NFKC", cell or "").split()) for cell in column.to_pylist()]


def find_columns(table, source, text, label):
    """The columns asked for, else those with a usual name, else the only ones that look the part."""
    cells = {name: table[name].drop_null().to_pylist() for name in table.column_names}

    def prose(name):
        return sum(len(cell.split()) for cell in cells[name]) > 3 * len(cells[name])

    def repeats(name):
        return 2 <= len(set(cells[name])) <= len(cells[name]) / 2

    def find(role, asked, usual, looks_right, taken=None):
        names = [name for name in cells if name != taken]
        if asked is not None:
            found = [name for name in names if name.casefold() == asked.casefold()]
        else:
            named = [name for word in usual for name in names if name.casefold() == word]
            found = named[:1] or list(filter(looks_right, names))
        if len(found) != 1:
            sys.exit(
                f"Which column of {source} holds the {role}? Its first line names {', '.join(map(repr, cells))}.\n"
                'Start the file with a line of names that has "text" and "label", or run\n'
                f"  {shlex.join([sys.executable, sys.argv[0], str(source)])} --text COLUMN --label COLUMN"
            )
        return found[0]

    text = find("text", text, ["text", "sentence"], prose, taken=label)
    return text, find("label", label, ["label", "category", "class", "sentiment"], repeats, taken=text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", nargs="?", type=Path, help="a CSV, JSON Lines or Parquet file")
    parser.add_argument("--text", metavar="COLUMN", help="the column to encode")
    parser.add_argument("--label", metavar="COLUMN", help="the column to predict")
    parser.add_argument("--out", type=Path, default=Path("caches/demo"), help="default: %(default)s")
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(parser.parse_args())
    except fc.CacheError as error:
        sys.exit(str(error))
