import pytest
import torch
from stillframe import _lifetime

torch.set_num_threads(1)


@pytest.fixture
def location(tmp_path):
    yield tmp_path / "run"
    _lifetime._close_all()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu" and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=f"{item.name} needs a CUDA GPU"))
