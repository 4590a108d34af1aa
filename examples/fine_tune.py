"""Move an ordinary fine-tuning script onto a cache, and compare the two: the same losses, in less time.

    python examples/fine_tune.py                      on generated pictures of shapes
    python examples/fine_tune.py --images FOLDER      on yours, with one subfolder for each class

Both versions train the same head on a frozen image model with Hugging Face's Trainer. `before` decodes every image
and runs the frozen model in every epoch. `after` does both once. Run the script again, and it finds the cache.
`with_views` then trains with random crops, which are cached too.
"""

import argparse
import random
import time
from pathlib import Path

import sample_data
import torch
from PIL import Image, ImageDraw
from transformers import AutoModel, PrinterCallback, Trainer, TrainingArguments, set_seed

import featcache as fc
from featcache.torch import Dataset, Examples, Loader, collate


def before(images, backbone, head, training):
    return losses_of(Trainer(Classifier(backbone, head), training, train_dataset=images))


def cached_features(images, backbone, training, path, views=None):
    return fc.cached(
        images,
        lambda batch: {"features": backbone(batch["pixels"]), "labels": batch["labels"]},
        path,
        # A Path stands for its file, so a later call decodes no image to see what has changed.
        key={"file": images.names},
        stamp={"file": images.files},
        views=views,
        identity={"backbone": backbone, "pixels": images.pixels},
        num_workers=training.dataloader_num_workers,
    )


def after(images, backbone, head, training, path):
    examples = Examples(cached_features(images, backbone, training, path))
    return losses_of(Trainer(head, training, train_dataset=examples, data_collator=collate))


def with_views(images, backbone, head, training, path, views):
    """Keep the random crops: store a few of each image, and give each epoch another."""
    snapshot = cached_features(images, backbone, training, path, views)
    loader = Loader(Dataset(snapshot.one_view, batch_size=32, shuffle="full"))
    optimizer = torch.optim.AdamW(head.parameters(), training.learning_rate)
    losses = []
    for epoch in range(int(training.num_train_epochs)):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            (loss := head(batch["features"], batch["labels"])["loss"]).backward()
            optimizer.step()
            losses.append(loss.item())
    return torch.tensor(losses)


# The rest is the ordinary script, which knows nothing of featcache.


class ImageFolder(torch.utils.data.Dataset):
    def __init__(self, folder, pixels, crops=False):
        self.crops = crops
        found = (
            file for file in folder.glob("*/[!.]*") if file.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")
        )
        self.names = sorted(file.relative_to(folder).as_posix() for file in found)
        self.files = [folder / name for name in self.names]
        self.pixels = pixels
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with Image.open(file := self.files[index]) as image:
            left, top = (random.uniform(0, 0.2 * side) for side in image.size) if self.crops else (0, 0)
            box = (left, top, *image.size)
            colours = bytearray(image.convert("RGB").resize((self.pixels, self.pixels), box=box).tobytes())
        pixels = torch.frombuffer(colours, dtype=torch.uint8).view(self.pixels, self.pixels, 3) / 255
        pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        return {"pixels": pixels.permute(2, 0, 1), "labels": self.classes.index(file.parent.name)}


class Backbone(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModel.from_pretrained(name).requires_grad_(False)

    def forward(self, pixels):
        return self.model(pixels.to(self.model.device)).pooler_output.flatten(1)


class Head(torch.nn.Sequential):
    def __init__(self, width, classes):
        super().__init__(torch.nn.Linear(width, 256), torch.nn.GELU(), torch.nn.Linear(256, classes))

    def forward(self, features, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(features), labels)}


class Classifier(torch.nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, pixels, labels):
        # The Trainer turns on training mode, in which even a frozen model has dropout and batch statistics.
        return self.head(self.backbone.eval()(pixels), labels)


def losses_of(trainer):
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return torch.tensor([line["loss"] for line in trainer.state.log_history if "loss" in line])


def shapes(folder, count, rng):
    """CLASS/N.jpg of a polygon with three to six corners, in a random place and colour."""
    for corners, name in enumerate(("triangle", "square", "pentagon", "hexagon"), 3):
        (folder / name).mkdir()
        for number in range(count // 4):
            image = Image.fromarray(rng.integers(0, 96, (12, 16, 3), "uint8")).resize((640, 480))
            circle = rng.integers([220, 180, 90], [420, 300, 170])
            colour = rng.integers(128, 256, 3)
            ImageDraw.Draw(image).regular_polygon(circle.tolist(), corners, rng.uniform(0, 360), tuple(colour))
            image.save(folder / name / f"{number:04}.jpg")


def main(args):
    """Returns the losses of each version, step by step."""
    folder = args.images or sample_data.generated(args.out / f"shapes-{args.count}", shapes, args.count)
    images = ImageFolder(folder, args.pixels)
    if len(images.classes) < 2:
        raise SystemExit(
            f"{folder} needs two or more subfolders of JPEG, PNG or WebP images, one for each class."
        )
    training = TrainingArguments(
        args.out / "trainer",
        num_train_epochs=args.epochs,
        per_device_train_batch_size=32,
        learning_rate=1e-3,
        dataloader_num_workers=args.workers,
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    backbone = Backbone(args.model).to(training.device).eval()
    width = backbone(images[0]["pixels"][None]).shape[1]
    # Labels are numbered by class, so another set of classes needs another cache, as another model does.
    path = args.out / f"features-{fc.fingerprint([args.model, args.pixels, images.classes])[:8]}"

    def timed(version, *more):
        set_seed(0)
        head = Head(width, len(images.classes))
        began = time.perf_counter()
        return version(images, backbone, head, training, *more), time.perf_counter() - began

    plain, slow = timed(before)
    cached, first = timed(after, path)
    _, second = timed(after, path)
    print("epoch  loss before  loss after")
    for epoch, (one, other) in enumerate(
        zip(plain.chunk(args.epochs), cached.chunk(args.epochs), strict=True), 1
    ):
        print(f"{epoch:5}  {one.mean():11.4f}  {other.mean():10.4f}")
    print(f"The largest difference in any of {len(plain)} steps is {(plain - cached).abs().max():.1e}.")
    print(f"before:            {slow:6.1f} s for {args.epochs} epochs over {len(images):,} images")
    print(f"after, first call: {first:6.1f} s, {slow / first:.1f} times as fast")
    print(f"after, next call:  {second:6.1f} s, {slow / second:.1f} times as fast")
    if args.views:
        head = Head(width, len(images.classes))
        cropped = ImageFolder(folder, args.pixels, crops=True)
        losses = with_views(cropped, backbone, head, training, f"{path}-views", args.views)
        last = losses.chunk(args.epochs)[-1].mean()
        print(f"With {args.views} random crops of each image, the last epoch's loss is {last:.4f}.")
    return plain, cached


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", type=Path, default=Path("caches/fine_tune"))
parser.add_argument("--images", type=Path, help="by default, they are generated")
parser.add_argument("--count", type=int, default=256, help="how many to generate")
parser.add_argument("--model", default="facebook/dinov2-small", help="or, for example, microsoft/resnet-50")
parser.add_argument("--pixels", type=int, default=112, help="the side to which images are resized")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--views", type=int, default=2, help="random crops of each image, for one more run")
parser.add_argument("--workers", type=int, default=0, help="processes that decode images")

if __name__ == "__main__":
    main(parser.parse_args())
