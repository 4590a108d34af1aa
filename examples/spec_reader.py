"""Read a featcache cache or saved plan without featcache, from SPEC.md alone.

    python examples/spec_reader.py FOLDER     # checks a cache or a plan, and prints its first rows or missing keys

The code is in spec_reading/, with a file for each part of the specification. Tensors come as NumPy arrays. NumPy lacks
bfloat16 and the float8 types, so those come as unsigned integers that hold the bits. The reader is written to be
understood rather than to be fast, and handles local folders only.
"""

import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))  # For programs that load this file by its path.
from spec_reading.caches import Cache
from spec_reading.manifests import Refused
from spec_reading.plans import Plan
from spec_reading.tensors import elements

__all__ = ["Cache", "Plan", "Refused", "elements"]


def main(folder):
    if (Path(folder) / "plan.json").exists():
        rows = Plan(folder)
    elif missing := Cache(folder).missing():
        sys.exit(f"{len(missing)} keys are missing, such as {missing[:5]}")
    else:
        rows = Cache(folder).snapshot()
        rows.check()
    print(len(rows), "rows")
    for row in itertools.islice(rows, 5):
        print({name: getattr(value, "shape", value) for name, value in row.items() if not name.startswith("_")})


if __name__ == "__main__":
    try:
        main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
    except (Refused, FileNotFoundError) as refusal:
        sys.exit(str(refusal))
