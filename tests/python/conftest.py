import gc
import shutil

import pytest
import torch
from serving import Server
from settings import COMMAND

from stillframe._core import lifetime

torch.set_num_threads(1)


@pytest.fixture
def location(tmp_path):
    yield tmp_path / "run"
    lifetime._close_all()


@pytest.fixture
def small_heap():
    """Trainer collects garbage at each start, and DCP's adapter searches the heap."""
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu" and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=f"{item.name} needs a CUDA GPU"))


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts servers. `key` is the one that this process then uses."""
    servers = []
    for name in ("KEY", "KEY_FILE", "TRANSPORT"):
        monkeypatch.delenv(f"STILLFRAME_{name}", raising=False)

    def start(*options, key=None, name=".", **others):
        if key:
            monkeypatch.setenv("STILLFRAME_KEY", key)
        (tmp_path / name).mkdir(exist_ok=True)
        servers.append(Server(COMMAND, tmp_path / name, "--pool", "64M", *options, **others))
        return servers[-1]

    yield start
    lifetime._close_all()
    for server in servers:
        server.stop()
        shutil.rmtree(server.drive, ignore_errors=True)
