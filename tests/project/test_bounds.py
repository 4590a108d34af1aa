import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTED_AT_THEIR_BOUNDS = ("cloud", "plot", "polars", "torch")


def release(text):
    return [*map(int, text.split(".")), 0, 0][:3]


def test_the_oldest_environment_has_exactly_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in TESTED_AT_THEIR_BOUNDS for each in project["optional-dependencies"][extra]]
    bounds = re.findall(r"([\w-]+)>=([\d.]+)", " ".join(project["dependencies"] + extras))
    pins = re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "constraints-oldest.txt").read_text(), re.MULTILINE)
    assert {name: release(bound) for name, bound in bounds} == {name: release(pin) for name, pin in pins}
