import pytest

from featcache.torch import Loader


@pytest.fixture(autouse=True)
def real_workers(monkeypatch):
    """`num_workers` starts processes even where a Loader could do without, since they are what is tested."""
    monkeypatch.setattr(Loader, "_wants_processes", lambda _: True)
