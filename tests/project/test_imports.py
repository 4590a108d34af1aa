"""The architecture's order of folders, held against every import: late ones and those for typing too."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import featcache as fc

ROOT = Path(__file__).parents[2]
# A folder may import from those before it, except that of readers/ only readers/state may import sql/:
# loader workers run the others, and DuckDB hangs in a forked child.
ORDER = [
    *("format", "format/storage", "format/memory", "format/parquet", "format/manifests"),
    *("sql", "sql/ledger", "sql/query", "sql/plans"),
    *("readers", "readers/tensors", "readers/snapshot", "readers/plans", "readers/batches"),
    *("readers/torch", "readers/check", "readers/display", "readers/state"),
    *("writers", "writers/tables", "writers/identity", "writers/intake", "writers/upkeep"),
    *("writers/encode", "writers/build", "writers/sources", "writers/cached", "writers/streams"),
    *("writers/share", "writers/importers", "writers/convert"),
    *("featcache", "featcache/torch", "featcache/ray", "featcache/cli/support", "featcache/cli"),
]
MOST_FILES = 15


def module_name(path):
    parts = path.with_suffix("").parts
    return ".".join(["featcache", *parts[parts[0] == "featcache" :]]).removesuffix(".__init__")


TOPS = {folder.split("/")[0] for folder in ORDER}
FILES = {
    module_name(path.relative_to(ROOT)): path.relative_to(ROOT)
    for top in TOPS
    for path in (ROOT / top).rglob("*.py")
    # `python -m featcache` starts the command line from the package's root, and nothing imports that file.
    if path.name != "__main__.py"
}


def imported_modules(source, package):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            if name.split(".")[0] == "featcache":
                yield name if name in FILES else name.rpartition(".")[0]


IMPORTS = {
    name: {*imported_modules((ROOT / path).read_bytes(), module_name(path.with_name("__init__.py")))} - {name}
    for name, path in FILES.items()
}


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("import featcache as fc", "featcache"),
        ("from featcache import Cache", "featcache"),
        ("from featcache import sql", "featcache.sql"),
        ("from ..writers.build import run", "featcache.writers.build.run"),
        ("def f(): import featcache.readers.lru", "featcache.readers.lru"),
        ("if TYPE_CHECKING: from .errors import log", "featcache.format.errors"),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, module):
    assert list(imported_modules(source, "featcache.format")) == [module]


def test_imports_follow_the_order_of_folders():
    wrong = []
    for name, imported in IMPORTS.items():
        for other in imported:
            ours, theirs = FILES[name].parent, FILES[other].parent
            apart = (ours.parts[0], theirs.parts[0]) == ("readers", "sql") and ours.name != "state"
            if apart or ORDER.index(str(theirs)) > ORDER.index(str(ours)):
                wrong.append(f"{FILES[name]} imports {FILES[other]}")
    assert wrong == []


def test_no_files_import_each_other_in_a_circle():
    assert {*graphlib.TopologicalSorter(IMPORTS).static_order()} == {*FILES}


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_says_its_job_and_is_small(folder):
    assert ast.get_docstring(ast.parse((ROOT / folder / "__init__.py").read_bytes()))
    assert len([path for path in (ROOT / folder).glob("*.py") if not path.name.startswith("__")]) <= MOST_FILES


def test_type_checkers_see_the_names_that_the_package_loads():
    tree = ast.parse((ROOT / "featcache/__init__.py").read_bytes())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    declared = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert declared == {name: getattr(fc, name).__module__ for name in fc.__all__}


def test_importing_featcache_loads_no_engine_and_no_torch():
    code = "import sys, featcache; print(*{'torch', 'duckdb', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_opening_and_status_load_nothing_that_writes():
    code = "import sys, featcache as fc; fc.open, fc.Status; print('featcache.writers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"]


def test_ml_dtypes_is_loaded_only_for_a_dtype_that_numpy_lacks():
    code = (
        "import sys, featcache as fc; fc.Cache, fc.open\n"
        "for dtype in 'float16', 'bfloat16': fc.Tensor(dtype, [2]); print('ml_dtypes' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]
