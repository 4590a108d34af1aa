"""A test that is never collected cannot fail."""

from fnmatch import fnmatch
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_pytest_enters_every_folder_that_holds_tests(pytestconfig):
    folders = {part for path in TESTS.rglob("test_*.py") for part in path.relative_to(TESTS).parent.parts}
    assert "build" in folders
    assert [
        name for name in folders for left in pytestconfig.getini("norecursedirs") if fnmatch(name, left)
    ] == []


def test_every_file_that_defines_a_test_is_named_so_that_pytest_takes_it():
    defining = [path for path in TESTS.rglob("*.py") if "\ndef test_" in path.read_text("utf-8")]
    assert [path for path in defining if not path.name.startswith("test_")] == []
