"""A sparse autoencoder on a language model's activations, cached from a stream of text up to a number of tokens.

    python examples/sparse_autoencoder.py
    python examples/sparse_autoencoder.py --tokens 40000

The second command encodes only the tokens that the first did not. Under torchrun, the processes share the shards.
"""

import argparse
import itertools
import random
from pathlib import Path

import sample_data
import torch
from transformers import AutoModel, AutoTokenizer

import featcache as fc
from featcache.torch import Dataset, Loader

LONGEST = 48
LAYERS = 3
SHARDS = 10_000
SHARD_TEXTS = 128


def text_stream():
    """Stands in for a corpus that is too large to finish. Each shard draws its own sentences, the same each time."""
    sentences = [line for text in sample_data.prose(80).values() for line in sample_data.sentences(text)]

    def read(number):
        yield from random.Random(number).sample(sentences, SHARD_TEXTS)

    return fc.Shards(range(SHARDS), read)


def activations(name, tokens, out):
    """One row for each text, with the hidden state of each of its tokens after the model's first layers."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModel.from_pretrained(name).eval()
    model.h = model.h[:LAYERS]
    model.ln_f = torch.nn.Identity()

    def encode(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        # The first position's state is far larger than the others, and would take up most of the loss.
        hidden = model(**batch).last_hidden_state[:, 1:]
        mask = batch.attention_mask[:, 1:]
        return {"h": fc.unpad(hidden.half(), mask), "token": fc.unpad(batch.input_ids[:, 1:], mask)}

    identity = {"model": model, "tokenizer": tokenizer, "longest": LONGEST}
    path = out / fc.fingerprint(name)[:8]
    return fc.cached(text_stream(), encode, path, identity=identity, limit=("T", tokens)), tokenizer


class Autoencoder(torch.nn.Module):
    """Each state is rebuilt from its `active` strongest features."""

    def __init__(self, width, features, active):
        super().__init__()
        self.encoder = torch.nn.Linear(width, features)
        self.decoder = torch.nn.Linear(features, width)
        self.decoder.weight.data = self.encoder.weight.data.T.clone()
        self.active = active

    def features(self, states):
        strengths = self.encoder(states)
        values, places = strengths.topk(self.active)
        return torch.zeros_like(strengths).scatter(-1, places, values.relu())

    def forward(self, states):
        """The share of the states' variance that is left unexplained."""
        return (self.decoder(self.features(states)) - states).square().mean() / states.var(0).mean()


def main(args):
    snapshot, tokenizer = activations(args.model, args.tokens, args.out)
    steps = snapshot.plan(columns=["h", "token"]).unnest("h")
    print(f"{len(snapshot):,} texts hold {len(steps):,} tokens")

    torch.manual_seed(0)
    model = Autoencoder(len(steps[0]["h"]), args.features, args.active)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    # Every batch mixes the tokens of all texts, with no shuffle buffer.
    loader = Loader(Dataset(steps, batch_size=256, shuffle="full"))
    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            (loss := model(batch["h"].float())).backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: {sum(losses) / len(losses):.3f} of the variance unexplained")

    batches = list(itertools.islice(loader, 8))
    tokens = torch.cat([batch["token"] for batch in batches])
    strengths = model.features(torch.cat([batch["h"] for batch in batches]).float())
    for feature in strengths.amax(0).topk(5).indices.tolist():
        strongest = tokens[strengths[:, feature].topk(6).indices]
        print(f"feature {feature}: {[tokenizer.decode(token) for token in strongest]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/sparse_autoencoder"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model of the GPT-2 family")
    parser.add_argument("--tokens", type=int, default=20_000, help="where the stream is cut off")
    parser.add_argument("--features", type=int, default=1024)
    parser.add_argument("--active", type=int, default=16, help="how many features stand for one token")
    parser.add_argument("--epochs", type=int, default=4)
    main(parser.parse_args())
