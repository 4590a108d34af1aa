import pytest
import torch

from featcache.torch import Loader


@pytest.fixture(autouse=True)
def real_workers(monkeypatch):
    """`num_workers` starts processes even where a Loader could do without, since they are what is tested."""
    monkeypatch.setattr(Loader, "_wants_processes", lambda _: True)


@pytest.fixture(autouse=True)
def short_wait_for_workers(monkeypatch):
    """torch waits this long for each worker of a loop that has raised, when the garbage collector finds that loop."""
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.3)
