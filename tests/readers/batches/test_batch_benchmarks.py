import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks read /proc.")
@pytest.mark.parametrize(
    ("script", "option", "line"),
    [("batching", "--rounds=1", "budget, flat"), ("shuffling", "--seeds=1", "256  full")],
)
def test_the_benchmarks_of_batches_run(script, option, line):
    command = [sys.executable, BENCHMARKS / f"{script}.py", "--rows=2000", option]
    assert line in subprocess.run(command, capture_output=True, text=True, check=True).stdout
