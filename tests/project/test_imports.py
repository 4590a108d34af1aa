import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "format": set(),
    "sql": {"format"},
    "readers": {"format"},
    "writers": {"format", "sql", "readers"},
    "api": {"format", "sql", "readers", "writers"},
    "cli": {"api"},
}


def imported_folders(source, package):
    """The line and the folder of each import of ours, wherever in the file it stands."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            top, inner, *_ = [*name.split("."), ""]
            if top == "featcache":
                yield node.lineno, inner if inner in MAY_IMPORT else "api"


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        ("import featcache as fc", "api"),
        ("from featcache import Cache", "api"),
        ("from featcache import sql", "sql"),
        ("from ..writers.build import build", "writers"),
        ("def f(): import featcache.readers.gather", "readers"),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, folder):
    assert list(imported_folders(source, "featcache.format")) == [(1, folder)]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    # `python -m featcache` starts the command line from the package's root, and nothing imports that file.
    paths = sorted({*(ROOT / folder).rglob("*.py")} - {ROOT / "api/__main__.py"})
    assert paths
    wrong = []
    for path in paths:
        package = ".".join(["featcache", *path.relative_to(ROOT).parent.parts[folder == "api" :]])
        wrong += [
            f"{path.relative_to(ROOT)}:{line} imports from {other}/"
            for line, other in imported_folders(path.read_bytes(), package)
            if other not in {folder, *MAY_IMPORT[folder]}
        ]
    assert not wrong


def test_importing_featcache_loads_no_engine_and_no_torch():
    code = "import sys, featcache; print(*{'torch', 'duckdb', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_ml_dtypes_is_loaded_only_for_a_dtype_that_numpy_lacks():
    code = (
        "import sys, featcache as fc; fc.Cache, fc.open\n"
        "for dtype in 'float16', 'bfloat16': fc.Tensor(dtype, [2]); print('ml_dtypes' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]
