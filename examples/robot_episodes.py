"""Embed robot episodes once with an image encoder, and share them among training recipes.

    python examples/robot_episodes.py                           build, or find what was built
    python examples/robot_episodes.py --window 2 --stride 3     another recipe; encodes nothing
    python examples/robot_episodes.py --cache PATH              needs no episodes, encoder or write access

--episodes names a folder of .npz files with "images" (uint8 [T, 2, H, W, 3]), "actions" [T, 58], "goal" [2], and
"source", the recording of which the episode is a copy.
"""

import argparse
import importlib.metadata
from pathlib import Path

import numpy as np
import sample_data
import torch

import featcache as fc
from featcache.torch import Dataset, Loader

VIEWS = 2
ACTIONS = 58
CHUNK = 8


def load_or_build(root, folder, encoder, rebuild=False):
    """Callers at the same time share the work. A changed episode costs one encode; a hit reads no episode."""
    # Each identity has a subfolder of its own. A miss logs what differs from the nearest one.
    cache = fc.Cache.under(
        root,
        key="episode",
        columns={
            "episode": str,
            "source": str,
            "patches": fc.Tensor("float16", ["T", VIEWS, encoder.patches, encoder.width]),
            "actions": fc.Tensor("float32", ["T", ACTIONS]),  # NaN and infinity are refused.
            "goal": fc.Tensor("float32", [2]),
        },
        identity={
            "dataset": {"name": folder.resolve().name, "views": VIEWS},
            "encoder": {"model": encoder.name, "pixels": encoder.pixels},
            "weights": fc.fingerprint(
                encoder.model
            ),  # The same inside DistributedDataParallel or torch.compile.
            "code": fc.fingerprint([Encoder, read_episode]),
            "libraries": {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        },
    )
    report = cache.build(
        [{"episode": file.stem, "file": str(file)} for file in folder.glob("*.npz")],
        lambda episodes: [episode | {"patches": encoder(images)} for images, episode in episodes],
        load=read_episode,
        stamp=lambda row: fc.fingerprint(Path(row["file"])),  # Size and time, taken again before the commit.
        batch_size=1,
        prune=True,
        force=rebuild,
    )
    print(f"encoded {report.encoded}, reused {report.reused}, in {cache.path}")
    return report.snapshot


def recipe(snapshot, window, stride):
    """Plans for training and validation, and the statistics of the training actions.

    Each step of an episode is an example: the last `window` frames, `stride` apart, and the next CHUNK actions.
    Where these reach past an end of the episode, its first or last step is repeated.
    """
    # One source in four is held out, with all of its copies.
    split = """SELECT episode, dense_rank() OVER (ORDER BY rand(0, source)) % 4 = 2 AS held_out FROM e"""
    tables = {"e": snapshot, "split": fc.query(split, tables={"e": snapshot})}
    train, validation = (
        fc.plan(
            """SELECT episode, source, goal, step, step - $back AS first, step + 1 AS next, step + $chunk AS last
               FROM e JOIN split USING (episode), range(T) AS steps(step)
               WHERE held_out = $held_out ORDER BY episode, step""",
            tables=tables,
            fetch={
                "patches": fc.Fetch("e", "patches", span=("first", "next"), stride=stride, edge="repeat"),
                "actions": fc.Fetch("e", "actions", span=("step", "last"), edge="repeat"),
            },
            params={"back": (window - 1) * stride, "chunk": CHUNK, "held_out": held_out},
        )
        for held_out in (False, True)
    )
    # Over whole episodes, since windows overlap.
    actions = fc.plan("SELECT actions FROM e JOIN split USING (episode) WHERE NOT held_out", tables=tables)
    return train, validation, actions.stats("actions", quantiles=[0.01, 0.99])


def main(args):
    if args.cache:
        snapshot = fc.open(args.cache)
    else:
        folder = args.episodes or sample_data.generated(args.out / "raw", sample_data.episodes, args.recordings)
        snapshot = load_or_build(args.out / "embedded", folder, Encoder(args.model, args.pixels), args.rebuild)
    train, validation, stats = recipe(snapshot, args.window, args.stride)
    print(f"{len(train)} windows to train on, {len(validation)} to validate on")
    print(f"action statistics from {stats['count']} training frames")

    low, high = torch.tensor(stats["quantiles"], dtype=torch.float32)
    for batch in Loader(Dataset(train, batch_size=8, shuffle="full", seed=0)):
        # A batch is yours to change in place: the next epoch reads the stored values again.
        # A loss would leave out the actions for which batch["actions_valid"] is false.
        batch["actions"].sub_(low).mul_(2 / (high - low + 1e-6)).sub_(1)
    print(f"the last batch: patches {list(batch['patches'].shape)}, actions {list(batch['actions'].shape)}")

    in_memory = list(snapshot.plan())
    frames = snapshot.get(in_memory[0]["episode"], columns=["patches"], rows=[0, 5, 2])["patches"]
    print(f"{len(in_memory)} episodes in memory; three chosen frames of the first: {list(frames.shape)}")


def read_episode(row):
    with np.load(row["file"]) as file:
        return file["images"], {"source": str(file["source"]), "actions": file["actions"], "goal": file["goal"]}


class Encoder:
    def __init__(self, name, pixels):
        from transformers import AutoModel

        self.name = name
        self.pixels = pixels
        self.model = AutoModel.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self.patches = (pixels // self.model.config.patch_size) ** 2
        self.width = self.model.config.hidden_size

    @torch.inference_mode()
    def __call__(self, images):
        """uint8 [T, views, H, W, 3] to float16 [T, views, patches, width]."""
        pixels = (images / np.float32(255) - np.float32([0.485, 0.456, 0.406])) / np.float32(
            [0.229, 0.224, 0.225]
        )
        pixels = torch.from_numpy(pixels).flatten(0, 1).permute(0, 3, 1, 2).to(self.model.device)
        pixels = torch.nn.functional.interpolate(pixels, self.pixels, mode="bicubic", antialias=True)
        states = torch.cat(
            [self.model(some).last_hidden_state[:, -self.patches :] for some in pixels.split(64)]
        )
        return states.unflatten(0, images.shape[:2]).half()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/robot_episodes"))
    parser.add_argument("--episodes", type=Path, help="by default, they are generated")
    parser.add_argument("--recordings", type=int, default=8, help="how many to generate")
    parser.add_argument("--cache", type=Path, help="read this cache, and build nothing")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--pixels", type=int, default=56, help="the side to which images are resized")
    parser.add_argument("--rebuild", action="store_true")
    parser.add_argument("--window", type=int, default=4)
    parser.add_argument("--stride", type=int, default=2)
    main(parser.parse_args())
