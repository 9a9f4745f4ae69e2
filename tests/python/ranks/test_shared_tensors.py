import pytest
import torch
from torch.testing import assert_close

import ringfuse.torch as hvd


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_views_of_a_shared_tensor_are_used_where_they_lie(rank, size, dtype):
    whole = hvd.shared_tensor((3, 6000, 2), dtype)
    assert whole.dtype == dtype and not whole.any()
    values = (torch.arange(36000, device="cpu").view(3, 6000, 2) % 7).to(dtype)
    whole.copy_(values + rank)
    total, before = size * values + sum(range(size)), hvd.stats()
    assert_close(
        hvd.allgather(whole[1, : rank + 1]),
        torch.cat([values[1, : it + 1] + it for it in range(size)]),
    )
    assert_close(hvd.reducescatter(whole[2], op=hvd.Sum), total[2].chunk(size)[rank])
    hvd.allreduce_(whole[1], op=hvd.Sum)
    hvd.broadcast_(whole[2], size - 1)
    assert_close(whole, torch.stack([values[0] + rank, total[1], values[2] + size - 1]))
    after = hvd.stats()
    assert after.operations - before.operations == 4 and len(after.waited_for) == size
    assert size == 1 or after.fallbacks == before.fallbacks


def test_an_operation_that_falls_back_to_copies_is_counted(rank, several):
    own, before = hvd.shared_tensor(5000).fill_(1), hvd.stats().fallbacks
    tensor = hvd.allreduce_(own if rank == 0 else own.clone(), op=hvd.Sum)
    assert (tensor == hvd.size()).all() and hvd.stats().fallbacks - before == (rank == 0)
