import contextlib
import gc
import shutil

import object_store
import pytest
import torch
from rings import BUILDS, EACH_STEP, Ring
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


@pytest.fixture
def start_ring(tmp_path):
    rings = []

    def start(layout=([0], [1], [2]), options=(EACH_STEP,), build="plain", **settings):
        if not (BUILDS / build / "tests/rank").exists():
            pytest.skip(f"`make build/{build}/built` builds the ranks")
        rings.append(Ring(tmp_path, layout, options, build=build, **settings))
        return rings[-1]

    yield start
    for ring in rings:
        ring.close()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The S3 server of the tests is {object_store.NAME}.")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("object-store")
    with pytest.MonkeyPatch.context() as monkeypatch:
        object_store.isolate(monkeypatch, directory)
        started = object_store.ObjectStore(directory)
    yield started
    started.stop()
    shutil.rmtree(directory)


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    """A new one, which this process and its children then reach."""
    object_store.isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    made = object_store.Bucket(s3_server)
    yield made
    lifetime._close_all()
    made.remove()


@pytest.fixture
def proxy(bucket, monkeypatch):
    """The bucket is then reached through it."""
    from store_proxy import Proxy

    with contextlib.closing(Proxy(bucket.store)) as started:
        monkeypatch.setenv("AWS_ENDPOINT_URL", started.endpoint)
        yield started
        started.fault = lambda request: None
        lifetime._close_all()
