import os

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


@pytest.fixture
def cache(tmp_path):
    """An empty cache for the rows of `support.row`."""
    return fc.Cache(tmp_path / "cache", key="id", columns=COLUMNS, partition_by="domain")


@pytest.fixture(scope="session")
def snapshot(tmp_path_factory):
    """101 rows of `support.row` in several files. Shared, so it must not be changed."""
    cache = fc.Cache(
        tmp_path_factory.mktemp("shared") / "cache", key="id", columns=COLUMNS, partition_by="domain"
    )
    return cache.build(todo(101), encode, batch_size=16, commit_seconds=0).snapshot
