"""A ten-stage caption curriculum for speech synthesis, in which a clip is stored once and presented many times.

    python examples/caption_curriculum.py --workers 2

A sampler has listed the presentations: which clip, annotation and reference, in which caption family, surface
form and mode. They become one saved plan for each stage, and every rule is checked before the first step.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import sample_data

import featcache as fc

FRAMES_A_SECOND = 12.5
BATCH_SIZE = 8
STAGES = {f"S{number:02}": number for number in range(1, 11)}
# The annotation fields that each caption family is made of.
FAMILIES = {
    "plain": [],
    "short": ["short"],
    "long": ["long"],
    "voice": ["voice"],
    "emotion": ["emotion"],
    "scene": ["scene"],
    "full": ["long", "voice", "emotion", "scene"],
}
# Left joins, so that a presentation of something that does not exist breaks a rule instead of vanishing.
STAGE = """
    SELECT p.* EXCLUDE (stage), c.transcript, c.T AS frames,
           a.clip AS annotated_clip, a.short, a.long, a.voice, a.emotion, a.scene
    FROM presentations p LEFT JOIN clips c USING (clip) LEFT JOIN annotations a USING (annotation)
    WHERE stage = $stage ORDER BY position"""
FETCH = {
    "codes": fc.Fetch("clips", "codes", dtype="int64"),
    "reference_codes": fc.Fetch("clips", "codes", on="reference", span=(0, "reference_frames"), dtype="int64"),
}
RULES = [
    "annotation IS NULL OR annotated_clip = clip",
    "reference IS DISTINCT FROM clip",
    "reference IS NULL OR reference_frames BETWEEN 1 AND 37",
    "mode = CASE WHEN reference IS NULL THEN 'describe' ELSE 'clone' END",
    "form IN ('prose', 'brackets')",
    f"family IN {tuple(FAMILIES)}",
    *(f"family <> '{family}' OR len({field}) > 0" for family, fields in FAMILIES.items() for field in fields),
]


def store(data, out):
    columns = {"clip": str, "transcript": str, "codes": fc.Tensor("int16", ["T", 8])}
    fc.Cache(out / "clips", key="clip", columns=columns).build(
        data / "clips.jsonl", lambda items: {"codes": [np.array(item["codes"], "i2") for item in items]}
    )
    columns = {"annotation": int, "clip": str, "short": str, "long": str}
    columns |= dict.fromkeys(["voice", "emotion", "scene"], pa.list_(pa.string()))
    fc.Cache(out / "annotations", key="annotation", columns=columns).build(
        data / "annotations.jsonl", lambda items: items
    )


def compile_stages(data, out):
    # fc.open refuses a cache that is unfinished, and a plan is saved whole or not at all.
    tables = {name: fc.open(out / name) for name in ("clips", "annotations")}
    tables["presentations"] = data / "presentations.jsonl"
    for name, number in STAGES.items():
        plan = fc.plan(STAGE, tables=tables, fetch=FETCH, require=RULES, params={"stage": number})
        plan.save(out / "stages" / name)


def load_curriculum(out):
    """Opening reads no examples; `curriculum[n]` reads the one at that position."""
    return fc.stages({name: fc.Plan.load(out / "stages" / name) for name in STAGES})


def with_prompt(example, rng):
    """`rng` is seeded by the position, which fixes stage, clip and family. The worker count plays no part."""
    fields = [example[name] for name in FAMILIES[example["family"]]]
    parts = [field if isinstance(field, str) else ", ".join(rng.permutation(field)) for field in fields]
    caption = [f"[{part}]" if example["form"] == "brackets" else part for part in parts]
    kept = {name: example[name] for name in ("clip", "codes", "reference_codes")}
    return kept | {"prompt": " ".join([*caption, f'"{example["transcript"]}"'])}


def account(shown):
    """By family and mode, for a whole plan or for `batches.table(0, step)`, the steps taken so far."""
    return fc.query(
        """SELECT family, mode, count(*) AS examples, sum(frames)::BIGINT AS frames,
                  sum(frames) / $rate / 3600 AS hours
           FROM shown GROUP BY ALL ORDER BY ALL""",
        tables={"shown": shown},
        params={"rate": FRAMES_A_SECOND},
    ).to_pylist()


def main(args):
    data = sample_data.generated(args.out / "data", sample_data.captioned_speech, args.clips)
    store(data, args.out)
    compile_stages(data, args.out)
    curriculum = load_curriculum(args.out)

    # `masks` adds codes_mask and reference_codes_mask, which is all false where there is no reference.
    options = {"batch_size": BATCH_SIZE, "masks": True, "transform": with_prompt}
    if args.workers:
        from featcache.torch import Dataset, Loader

        batches = Loader(
            Dataset(curriculum, **options), num_workers=args.workers, multiprocessing_context="spawn"
        )
    else:
        batches = curriculum.batches(**options)
    # A trainer would take batch["codes"] and batch["reference_codes"] too, with their masks.
    prompts = [prompt for batch in batches for prompt in batch["prompt"]]
    (args.out / "prompts.json").write_text(json.dumps(prompts, indent=0))
    print(
        f"{len(prompts):,} presentations in {len(batches):,} steps. The longest prompt:\n{max(prompts, key=len)}"
    )
    for row in account(curriculum):
        print("{family:8} {mode:9} {examples:6,} examples {frames:9,} frames {hours:7.3f} hours".format(**row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("caches/caption_curriculum"))
    parser.add_argument("--clips", type=int, default=200, help="how many to generate")
    parser.add_argument("--workers", type=int, default=0, help="loader processes; these need torch")
    main(parser.parse_args())
