"""Offline distillation: train a small student on a teacher's top-k logits, with and without a cache.

    python examples/distillation.py

Without a cache the teacher runs in every epoch. With one it runs once, and the student's losses are the same.
"""

import argparse
import time
from pathlib import Path

import sample_data
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import featcache as fc
from featcache.torch import Dataset, Loader

BATCH_SIZE = 16
LONGEST = 32


class Teacher:
    def __init__(self, name, top):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = AutoModelForCausalLM.from_pretrained(name).eval()
        self.top = top

    @torch.no_grad()
    def padded(self, texts):
        """The tokens, the greatest logits after each with their ids, and the mask."""
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        logits, ids = self.model(**tokens).logits.topk(self.top)
        return {"tokens": tokens.input_ids, "logits": logits, "ids": ids}, tokens.attention_mask.bool()

    def encode(self, texts):
        columns, mask = self.padded(texts)
        return {name: fc.unpad(values, mask) for name, values in columns.items()}


class Student(torch.nn.Module):
    """It scores only the teacher's candidates, from the token before."""

    def __init__(self, vocabulary):
        super().__init__()
        self.before = torch.nn.Embedding(vocabulary, 16)
        self.after = torch.nn.Embedding(vocabulary, 16)

    def forward(self, batch, mask):
        scores = torch.einsum("nd,nkd->nk", self.before(batch["tokens"][mask]), self.after(batch["ids"][mask]))
        return torch.nn.functional.cross_entropy(scores / 4, batch["logits"][mask].softmax(-1))


def losses_of(batches, vocabulary):
    torch.manual_seed(0)
    student = Student(vocabulary)
    optimizer = torch.optim.SGD(student.parameters(), 20)
    losses = []
    for batch, mask in batches:
        optimizer.zero_grad()
        (loss := student(batch, mask)).backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def without_cache(texts, teacher, epochs):
    for _ in range(epochs):
        for start in range(0, len(texts), BATCH_SIZE):
            yield teacher.padded(texts[start : start + BATCH_SIZE])


def with_cache(texts, teacher, epochs, path):
    identity = {"model": teacher.model, "tokenizer": teacher.tokenizer, "top": teacher.top, "longest": LONGEST}
    snapshot = fc.cached(texts, teacher.encode, path, identity=identity, batch_size=BATCH_SIZE)
    # Unshuffled, so that both runs have the same batches.
    loader = Loader(Dataset(snapshot, batch_size=BATCH_SIZE, masks=True))
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            yield batch, batch["tokens_mask"]


def main(args):
    texts = [line for text in sample_data.prose(40).values() for line in sample_data.sentences(text)][
        : args.count
    ]
    teacher = Teacher(args.model, args.top)
    path = args.out / fc.fingerprint([args.model, args.top])[:8]

    def timed(batches):
        began = time.perf_counter()
        return losses_of(batches, teacher.model.config.vocab_size), time.perf_counter() - began

    plain, slow = timed(without_cache(texts, teacher, args.epochs))
    cached, fast = timed(with_cache(texts, teacher, args.epochs, path))
    print("epoch  loss without a cache  loss with one")
    for epoch, pair in enumerate(zip(plain.chunk(args.epochs), cached.chunk(args.epochs), strict=True), 1):
        print(f"{epoch:5}  {pair[0].mean():20.4f}  {pair[1].mean():13.4f}")
    print(f"The largest difference in any of {len(plain)} steps is {(plain - cached).abs().max():.1e}.")
    print(f"It took {slow:.1f} s without a cache, and {fast:.1f} s with one.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/distillation"))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--top", type=int, default=8, help="how many logits to keep after each token")
    parser.add_argument("--count", type=int, default=256, help="how many sentences")
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args())
