import gc
import json
import multiprocessing
import os
import re

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import COLUMNS, encode, todo

import featcache as fc

pytest_plugins = ["object_servers"]
os.environ.setdefault("FEATCACHE_PROGRESS", "0")
# Processes that tests start import the helpers in this folder too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")]))
settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Other programs' libraries, which the environment of `make test-oldest` does not have.
OTHERS = (
    *("accelerate", "datasets", "h5py", "huggingface_hub", "jax", "lightning"),
    *("markdown_it", "peft", "ray", "transformers"),
)


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="skip the tests that import another program's library")


def pytest_collection_finish():
    """Collecting has imported large libraries, whose objects every later garbage collection would walk through."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    error = call.excinfo and call.excinfo.value
    if item.config.getoption("core") and isinstance(error, ModuleNotFoundError) and error.name in OTHERS:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {error.name}")
    return report


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core") and collection_path.suffix == ".py":
        imported = re.findall(r"^(?:import|from) (\w+)", collection_path.read_text("utf-8"), re.MULTILINE)
        return any(name in OTHERS for name in imported) or None
    return None


@pytest.fixture
def cache(tmp_path):
    """An empty cache for the rows of `support.row`."""
    return fc.Cache(tmp_path / "cache", key="id", columns=COLUMNS, partition_by="domain")


@pytest.fixture
def forking():
    """For tests that give workers a lambda or a local function. Python 3.14 no longer forks by default."""
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


@pytest.fixture(scope="session")
def snapshot(tmp_path_factory):
    """101 rows of `support.row` in several files. Shared, so it must not be changed."""
    cache = fc.Cache(
        tmp_path_factory.mktemp("shared") / "cache", key="id", columns=COLUMNS, partition_by="domain"
    )
    return cache.build(todo(101), encode, batch_size=16, commit_seconds=0).snapshot


@pytest.fixture(autouse=True)
def unpinned(request, tmp_path_factory):
    """Saving a plan pins its snapshot. Left in the shared cache, the pin would reach later tests' copies of it."""
    yield
    if "snapshot" in request.fixturenames:
        for version in tmp_path_factory.getbasetemp().glob("shared0/cache/versions/*.json"):
            if json.loads(version.read_text())["operation"] == "pin":
                version.unlink()
