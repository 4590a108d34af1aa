"""Input for the examples when you bring none. Nothing here uses featcache."""

import json
import re
import sysconfig
import tempfile
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def generated(folder, fill, size):
    """`folder`, filled by `fill` unless it exists. It appears whole, however many processes call this."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            fill(draft, size, np.random.default_rng(0))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder


def audio(folder, clips, rng):
    """DOMAIN/N.wav of noise with beeps in it, and DOMAIN/N.json with the targets that the domain has."""
    for domain in ("train", "validation", "test", "benchmark"):
        (folder / domain).mkdir()
        for number in range(clips):
            time = np.arange(320 * rng.integers(50, 150)) / 16_000
            events = [[0.1 + 0.4 * beep, 0.3 + 0.4 * beep] for beep in range(number % 3)]
            beeping = sum(((start <= time) & (time < stop) for start, stop in events), np.zeros(len(time)))
            sound = 0.4 * beeping * np.sin(2 * np.pi * 440 * time) + rng.normal(0, 0.02, len(time))
            with wave.open(str(folder / domain / f"{number:04}.wav"), "wb") as file:
                file.setparams((1, 2, 16_000, 0, "NONE", ""))
                file.writeframes((sound * 32_767).astype("<i2").tobytes())
            notes = {"clip": f"{domain}/take #{number}", "speaker": ["Zoë", "Дмитрий", "美咲"][number % 3]}
            if domain != "benchmark":
                notes["labels"] = beeping[::320].astype(int).tolist()
            if domain != "test":
                notes["events"] = events
            (folder / domain / f"{number:04}.json").write_text(json.dumps(notes))


def captioned_speech(folder, clips, rng):
    """Clips, annotations of two clips in three, and the presentations that a sampler chose for ten stages."""
    tags = {
        "voice": ["deep", "bright", "raspy", "soft"],
        "emotion": ["calm", "amused", "tense", "weary"],
        "scene": ["studio", "street", "echo", "phone"],
    }
    speech = []
    annotations = {}
    presentations = []
    for number in range(clips):
        clip = f"clip-{number:04}"
        codes = rng.integers(0, 1024, (rng.integers(40, 200), 8))
        speech.append({"clip": clip, "transcript": f"This is line {number}.", "codes": codes.tolist()})
        if number % 3:
            row = {name: rng.choice(words, 3, replace=False).tolist() for name, words in tags.items()}
            row["short"] = f"A {row['voice'][0]} voice."
            row["long"] = f"Someone {row['emotion'][0]} reads a line aloud." if number % 2 else None
            annotations[clip] = {"annotation": 1000 + number, "clip": clip, **row}
    families = ["plain", "short", "voice", "emotion", "scene", "long", "full"]
    for stage in range(1, 11):
        for position, number in enumerate(rng.integers(0, clips, 2 * clips)):
            annotation = annotations.get(clip := speech[number]["clip"], {})
            possible = 1 if not annotation else 7 if annotation["long"] else 5
            family = families[rng.integers(min(stage, possible))]
            cloned = rng.random() < stage / 20
            presentations.append(
                {
                    "stage": stage,
                    "position": position,
                    "clip": clip,
                    "annotation": None if family == "plain" else annotation["annotation"],
                    "reference": speech[(number + rng.integers(1, clips)) % clips]["clip"] if cloned else None,
                    "reference_frames": int(rng.integers(1, 38)) if cloned else None,
                    "family": family,
                    "form": ["prose", "brackets"][rng.integers(2)],
                    "mode": "clone" if cloned else "describe",
                }
            )
    tables = {"clips": speech, "annotations": annotations.values(), "presentations": presentations}
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def episodes(folder, recordings, rng):
    """A block that slides towards a goal, seen by two cameras. Each recording comes with a jittered copy."""
    for number in range(recordings):
        path = np.linspace(rng.uniform(0, 48, 2), rng.uniform(0, 48, 2), rng.integers(10, 16))
        actions = rng.normal(number, 1, (len(path), 58))
        for copy in range(2):
            images = rng.integers(0, 40, (len(path), 2, 64, 64, 3), np.uint8)
            for image, (x, y) in zip(images, path.astype(int) + 2 * copy, strict=True):
                image[0, y : y + 12, x : x + 12, 0] = image[1, x : x + 12, y : y + 12, 0] = 255
            arrays = {"images": images, "actions": actions.astype("f4"), "goal": path[-1].astype("f4")}
            np.savez(folder / f"recording-{number}-{copy}.npz", source=f"recording-{number}", **arrays)


def prose(count):
    """Sections of the Python language reference, by name."""
    return dict(sorted(topics.items())[:count])


def code(count):
    """Modules of the standard library, by name."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:count]
    return {file.name: file.read_text("utf-8") for file in files}


def sentences(text):
    return [" ".join(part.split()) for part in re.split(r"(?<=[.!?])\s+|\n\s*\n", text) if part.strip()]
