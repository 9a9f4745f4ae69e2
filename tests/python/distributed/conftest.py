"""Each rank runs these tests in the same order, in a default process group of our backend.

TEST_DEVICE=cuda puts their tensors on a GPU.
"""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=120)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(condition): for releases of PyTorch that have an API")


def pytest_collection_modifyitems(items):
    """A test of what only newer releases have is left out on older ones, never on the newest."""
    if not hasattr(dist, "BackendBase"):
        items[:] = [it for it in items if all(mark.args[0] for mark in it.iter_markers("needs"))]


@pytest.fixture(scope="session", autouse=True)
def world():
    # Newer releases find the backend by themselves, which these tests must show.
    if torch.__version__ < "2.5" or "TEST_DEVICE" in os.environ:
        import ringfuse.torch  # noqa: F401
    dist.init_process_group("ringfuse", timeout=TIMEOUT)
    if os.environ.get("TEST_DEVICE") == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        torch.set_default_device("cuda")
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session", autouse=True)
def gloo(world):
    """Comes first, since Gloo can make no group once the ranks differ in how many they made."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


@pytest.fixture
def timeout():
    return TIMEOUT


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def size():
    return dist.get_world_size()


@pytest.fixture
def group_of():
    """Gives ringfuse's own `Group` of a process group."""
    return lambda group: group._get_backend(torch.device("cpu"))._group
