import pytest
import torch
from torch.testing import assert_close

import ringfuse.torch as hvd


def gradient(call, shape, weight):
    own = torch.ones(shape, requires_grad=True)
    (call(own) * weight).sum().backward()
    return own.grad


def test_allreduce(rank, size):
    total = size * (size + 1) / 2
    for op, expected in [(hvd.Sum, total), (hvd.Average, total / size)]:
        grad = gradient(lambda x, op=op: hvd.allreduce(x, op=op, prescale_factor=2), 2, rank + 1)
        assert_close(grad, torch.full((2,), 2 * expected))
    grad = gradient(lambda x: hvd.grouped_allreduce([x, x.long(), 2 * x])[2], 2, 1)
    assert_close(grad, torch.full((2,), 2.0))


def test_allgather(rank, size):
    rows = torch.arange(size * (size + 1) / 2)
    expected = rows.split(list(range(1, size + 1)))[rank] * (size + 1) / 2
    assert_close(gradient(hvd.allgather, rank + 1, rows * (rank + 1)), expected)


def test_broadcast(rank, size):
    grad = gradient(lambda x: hvd.broadcast(x, size - 1), 2, rank + 1)
    assert_close(grad, torch.full((2,), (size + 1) / 2 * (rank == size - 1)))


def test_alltoall_with_rows_that_are_not_sent(rank, size):
    grad = gradient(lambda x: hvd.alltoall(x, [1] * size)[0], size + 1, rank + 1)
    assert grad.tolist() == [*range(1, size + 1), 0]


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_reducescatter(rank, size, op):
    grad = gradient(lambda x: hvd.reducescatter(x, op=op, postscale_factor=3), size, rank + 1)
    assert_close(grad, torch.arange(1.0, size + 1) * 3 * (size if op == hvd.Sum else 1))


def test_a_result_can_be_changed_in_place_and_differentiated_twice(size):
    own = torch.full((1,), 3.0, requires_grad=True)
    [grad] = torch.autograd.grad(hvd.allgather(own).mul_(2).square().sum(), own, create_graph=True)
    # Each derivative of an allgather averages over the ranks.
    assert [grad.item(), torch.autograd.grad(grad, own)[0].item()] == pytest.approx([24, 8 / size])


def test_every_operation_and_its_gradient_work_while_a_rank_has_joined(rank, size, several):
    active = size - 1
    if rank < active:
        own = torch.tensor([rank + 3.0])
        assert hvd.allreduce(own, op=hvd.Min) == 3
        assert hvd.allreduce(own, op=hvd.Product) == [3, 12][active - 1]
        assert_close(gradient(hvd.allreduce, 1, 1), torch.tensor([active / size]))
        assert_close(gradient(hvd.allgather, 2, 1), torch.full((2,), active / size))
        assert gradient(hvd.reducescatter, size, 1).tolist() == [1] * active + [0]
        assert hvd.alltoall(own.repeat(active), [1] * active + [0])[0].tolist() == [3, 4][:active]
        assert hvd.broadcast(own, 0) == 3
        assert hvd.allgather_object(rank) == list(range(active))
        hvd.barrier()
    assert hvd.join(-1) < active
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size


def test_a_lazy_zero_gradient_has_no_memory_and_is_reduced_all_the_same():
    x = torch.ones(3, requires_grad=True)
    torch.sgn(hvd.allreduce(x)).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]
    assert hvd.allgather(torch._efficientzerotensor(1)).tolist() == [0] * hvd.size()


@pytest.mark.parametrize(
    "overwrite",
    [
        hvd.allreduce_,
        lambda it: hvd.grouped_allreduce_([it[::2]]),
        lambda it: hvd.synchronize(hvd.broadcast_async_(it, 0)),
    ],
)
def test_a_backward_pass_does_not_use_values_that_a_call_has_overwritten(rank, overwrite):
    values = torch.full((3,), float(rank))
    loss = (torch.ones(3, requires_grad=True) * values).sum()
    overwrite(values)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
