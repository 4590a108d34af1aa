"""Cache a frozen speech encoder's features for a folder of audio, on any number of GPUs.

    python examples/speech_features.py --smoke                  a trial of four clips a domain; stores nothing
    torchrun --standalone --nproc-per-node 2 examples/speech_features.py
    python examples/speech_features.py --status                 from another shell, at any time

Stop it whenever you like, and go on with any number of processes. --audio names a folder of DOMAIN/NAME.wav.
NAME.json, where present, holds "clip", "labels" at 50 Hz, "events" as [start, stop] seconds, and any metadata.
"""

import argparse
import hashlib
import json
import os
import sys
import wave
from pathlib import Path

import numpy as np
import sample_data
import torch

import featcache as fc
from featcache.torch import Dataset, Loader

RATE = 16_000
WIDTH = 64
COLUMNS = {
    "domain": str,
    "position": int,
    "clip": str,
    "metadata": str,
    "seconds": float,
    "waveform_hash": str,
    "pooled": fc.Tensor("float16", [WIDTH]),
    "frames": fc.Tensor("float16", ["T", WIDTH]),
    "times": fc.Tensor("float32", ["T"]),
    "labels": fc.Tensor("int8", ["L"], nullable=True),
    "events": fc.Tensor("float32", ["E", 2], nullable=True),
}


def main(args):
    path = args.out / args.model.replace("/", "--")
    if args.status:
        return show(fc.Cache(path).status())

    audio = args.audio or sample_data.generated(args.out / "audio", sample_data.audio, args.clips)
    # A clip's name is known only once it is decoded, so the key is its place in the source.
    todo = [
        {"domain": domain, "position": position, "file": str(file)}
        for domain in args.domains or sorted(folder.name for folder in audio.glob("*/"))
        for position, file in enumerate(sorted((audio / domain).glob("*.wav")))
    ]
    encoder = Encoder(args.model)
    cache = fc.Cache(
        path,
        key=("domain", "position"),
        columns=COLUMNS,
        partition_by="domain",
        identity={"weights": fc.fingerprint(encoder), "code": fc.fingerprint([Encoder, decode]), "rate": RATE},
    )
    if args.smoke:
        return smoke(cache, todo, encoder)

    # No rank, world size or process group: whoever makes this call takes a share of what is left.
    report = cache.build(
        todo,
        encoder.encode,
        load=decode,
        stamp=stamp,
        batch_size=args.batch_size,
        commit_seconds=30,
        on_error="record",
        prune=not args.domains,
    )
    print(f"rank {os.environ.get('RANK', 0)}: encoded {report.encoded}, reused {report.reused}")
    if report.snapshot is None:
        show(cache.status())
        sys.exit("Some clips are missing. Mend or remove those that failed, and run this again.")
    return None


def smoke(cache, todo, encoder):
    """Take stored bytes through batching, a probe's loss and its backward pass."""
    snapshot = cache.smoke(todo, encoder.encode, rows=4, load=decode)
    probe = torch.nn.Linear(WIDTH, 1)
    for batch in Loader(Dataset(snapshot, batch_size=4)):
        real = torch.arange(batch["frames"].shape[1]) < batch["frames_shape"][:, :1]
        loss = torch.nn.functional.mse_loss(probe(batch["frames"].float())[..., 0][real], batch["times"][real])
        loss.backward()
    if not (probe.weight.grad.isfinite().all() and probe.weight.grad.any()):
        sys.exit("The probe got no usable gradient.")
    touched = any(weight.requires_grad or weight.grad is not None for weight in encoder.parameters())
    if touched or fc.fingerprint(encoder) != snapshot.identity["weights"]:
        sys.exit("The encoder did not stay frozen.")
    print(f"smoke run passed: {len(snapshot)} clips, last loss {loss.item():.3f}, encoder frozen")


def show(status):
    for part in status.partitions:
        print(f"{part['partition']['domain']}: {part['done']} done, {part['missing']} missing")
    for writer in status.writers:
        rate = f", {writer['rate']:.1f} a second" if writer["rate"] else ""
        print(f"{writer['writer']}: {writer['committed']} committed{rate}")
    for failure in status.failures.to_pylist():
        print(f"failed: {failure['domain']} {failure['position']}: {failure['_error']}")


def stamp(row):
    """Names, sizes and times, so a clip that was edited or changed its place is encoded again."""
    file = Path(row["file"])
    return fc.fingerprint([path for path in (file, file.with_suffix(".json")) if path.exists()])


def decode(row):
    """Runs in threads, ahead of the encoder, and only for clips that are not stored yet."""
    path = Path(row["file"])
    try:
        with wave.open(str(path)) as file:
            channels, width, rate, length, *_ = file.getparams()
            data = file.readframes(length)
    except (wave.Error, EOFError) as error:
        raise ValueError(f"{path.name} is not a PCM WAV file: {error}") from None
    if width != 2 or not 0.1 <= length / rate <= 30:
        raise ValueError(f"{path.name} must have 16-bit samples, and last from 0.1 to 30 seconds.")
    sound = np.frombuffer(data, "<i2").reshape(length, channels).mean(1, dtype="f4") / 32_768
    if rate != RATE:
        sound = np.fft.irfft(np.fft.rfft(sound), length * RATE // rate) * (RATE / rate)
    notes = json.loads(side.read_bytes()) if (side := path.with_suffix(".json")).exists() else {}
    labels = notes.pop("labels", None)
    events = notes.pop("events", None)
    return sound, {
        "clip": notes.pop("clip", path.stem),
        "metadata": json.dumps(notes, ensure_ascii=False),
        "seconds": length / rate,
        "waveform_hash": hashlib.sha256(sound).hexdigest(),
        "labels": None if labels is None else np.array(labels, "i1"),
        "events": None if events is None else np.array(events, "f4").reshape(-1, 2),
    }


class Encoder(torch.nn.Module):
    """Whisper's encoder at half its frame rate, under a fixed projection to WIDTH features."""

    def __init__(self, name):
        from transformers import AutoFeatureExtractor, AutoModel

        super().__init__()
        self.spectrogram = AutoFeatureExtractor.from_pretrained(name)
        self.whisper = AutoModel.from_pretrained(name).encoder
        signs = np.random.RandomState(0).choice([-1.0, 1.0], (self.whisper.config.d_model, WIDTH))
        self.register_buffer("projection", torch.tensor(signs / WIDTH**0.5, dtype=torch.float32))
        self.to(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
        self.eval().requires_grad_(False)

    @torch.inference_mode()
    def encode(self, items):
        inputs = self.spectrogram([sound for sound, _ in items], sampling_rate=RATE, return_tensors="pt")
        states = self.whisper(inputs.input_features.to(self.projection.device)).last_hidden_state
        rows = []
        for state, (sound, row) in zip(states, items, strict=True):
            frames = state[: len(sound) // 320 : 2] @ self.projection
            times = torch.arange(len(frames)) / 25
            rows.append(row | {"frames": frames.half(), "pooled": frames.mean(0).half(), "times": times})
        return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/speech_features"))
    parser.add_argument("--audio", type=Path, help="by default, clips are generated")
    parser.add_argument("--clips", type=int, default=16, help="how many to generate for each domain")
    parser.add_argument("--domains", nargs="+", help="encode only these")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--status", action="store_true")
    main(parser.parse_args())
