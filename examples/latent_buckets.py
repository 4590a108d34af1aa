"""Fine-tune a diffusion model from bfloat16 latents in shape buckets, with caption variants and dropout.

    python examples/latent_buckets.py

Text embeddings are a second cache, keyed by caption, so a new caption encodes no video and a shared one is stored
once. Seeded noise stands for the outputs of the autoencoder and the text encoder.
"""

import argparse
import zlib
from pathlib import Path

import torch

import featcache as fc
from featcache.torch import Dataset, Loader

SHAPES = [(1, 32, 32), (1, 24, 40), (5, 16, 16)]
SUBJECTS = ["a fox", "a harbour", "a violin", "rain on a window", "a night train"]
# One caption for each video, chosen anew in each epoch. A dropped one is the empty caption.
EPOCH = """
    SELECT video, latent, F, H, W,
           CASE WHEN rand($epoch, 'drop', video) < $dropout THEN ''
                ELSE arg_min(caption, rand($epoch, video, caption)) END AS caption
    FROM latents JOIN captions USING (video) GROUP BY video, latent, F, H, W ORDER BY video"""


def build(out, videos, captions):
    columns = {"video": str, "latent": fc.Tensor("bfloat16", [16, "F", "H", "W"])}
    latents = fc.Cache(out / "latents", key="video", columns=columns, identity={"autoencoder": "noise"}).build(
        videos,
        lambda items: {"latent": [noise(f"{v['video']} {v['revision']}", 16, *v["shape"]) for v in items]},
        stamp="revision",  # An edited video costs one encode.
    )
    columns = {"caption": str, "embedding": fc.Tensor("bfloat16", ["N", 64])}
    texts = fc.Cache(out / "texts", key="caption", columns=columns, identity={"encoder": "noise"}).build(
        {"caption": ["", *{row["caption"] for row in captions}]},
        lambda items: {"embedding": [noise(t["caption"], 1 + len(t["caption"].split()), 64) for t in items]},
    )
    print(f"encoded {latents.encoded} videos and {texts.encoded} captions")
    return {"latents": latents.snapshot, "texts": texts.snapshot, "captions": captions}


def loader(tables, dropout):
    """One loader serves all epochs, and its `state_dict` resumes in any of them."""

    def plan_of(epoch):
        fetch = {"text": fc.Fetch("texts", "embedding")}
        return fc.plan(EPOCH, tables=tables, fetch=fetch, params={"epoch": epoch, "dropout": dropout})

    return Loader(Dataset(plan_of, batch_size=4, shuffle="full", seed=0, bucket_by=["F", "H", "W"]))


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode()))).bfloat16()


def sources(count):
    videos = [{"video": f"video-{n}", "shape": SHAPES[n % len(SHAPES)], "revision": 1} for n in range(count)]
    captions = [
        {"video": video["video"], "caption": wording.format(SUBJECTS[n % len(SUBJECTS)])}
        for n, video in enumerate(videos)
        for wording in ("{}", "a close view of {}")
    ]
    return videos, captions


def main(args):
    batches = loader(build(args.out, *sources(args.videos)), args.dropout)
    for epoch in range(3):
        batches.set_epoch(epoch)
        shapes = set()
        dropped = 0
        for batch in batches:
            shapes.add(tuple(batch["latent"].shape[1:]))
            dropped += batch["caption"].count("")
        print(f"epoch {epoch}: {batch['latent'].dtype} in {sorted(shapes)}, {dropped} captions dropped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/latent_buckets"))
    parser.add_argument("--videos", type=int, default=120)
    parser.add_argument("--dropout", type=float, default=0.1)
    main(parser.parse_args())
