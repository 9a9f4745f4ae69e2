"""What holds only for CUDA tensors. These tests run in the bundle of scripts/gpu-check."""

import pytest
import torch

import ringfuse.torch as hvd


@pytest.fixture(autouse=True)
def on_a_gpu():
    if not torch.ones(1).is_cuda:
        pytest.skip("it needs a GPU")


def test_a_gathered_result_is_allocated_once_and_by_pytorch(size):
    own = torch.ones(1 << 20, dtype=torch.uint8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gathered = hvd.allgather(own)
    assert size << 20 <= torch.cuda.max_memory_allocated() - before < (2 * size) << 20
    assert gathered.all()


def test_synchronize_leaves_the_wait_to_the_current_stream(size):
    values, side = hvd.allreduce(torch.ones(1000)), torch.cuda.Stream()
    torch.cuda._sleep(2_000_000_000)
    handle = hvd.allreduce_async_(values, op=hvd.Sum)
    with torch.cuda.stream(side):
        result = hvd.synchronize(handle)
        assert not side.query()
        assert result.tolist() == [size] * 1000
