"""Each rank runs these tests in the same order. TEST_DEVICE=cuda puts their tensors on a GPU."""

import os

import pytest
import torch

import ringfuse.torch as hvd
from ringfuse.torch._optim import backward

DEVICE = os.environ.get("TEST_DEVICE", "cpu")


@pytest.fixture(scope="session", autouse=True)
def job():
    os.environ.setdefault("RINGFUSE_STALL_TIMEOUT", "60s")
    hvd.init()
    if DEVICE == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
        torch.set_default_device("cuda")
        torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def sends_at_once(monkeypatch):
    """Makes the small gradients of a test travel during the backward pass, as large ones do."""
    monkeypatch.setattr(backward, "BYTES_PER_SEND", 0)


@pytest.fixture(autouse=True)
def odd_jobs_send_at_once(request):
    if hvd.size() % 2 == 1:
        request.getfixturevalue("sends_at_once")


@pytest.fixture
def rank():
    return hvd.rank()


@pytest.fixture
def size():
    return hvd.size()


@pytest.fixture
def several():
    if hvd.size() == 1:
        pytest.skip("it needs several ranks")
