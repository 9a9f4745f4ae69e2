import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ringfuse.torch as hvd


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_it_equals_batch_norm_of_the_combined_batch(rank, size, options):
    ours, reference = hvd.SyncBatchNorm(3, **options), nn.BatchNorm2d(3, **options)
    rows = list(range(2, size + 2))
    for step in range(3):
        ours.train(step < 2), reference.train(step < 2)
        torch.manual_seed(step)
        whole, weights = (
            (torch.randn(sum(rows), 3, 2, 2) + 5).requires_grad_(),
            torch.randn(sum(rows), 3, 2, 2),
        )
        own = whole.detach().split(rows)[rank].requires_grad_()
        # In evaluation mode each rank is alone, even if it has no running statistics.
        parts = whole.split(sum(rows) if ours.training else rows)
        output, expected = ours(own), torch.cat([reference(part) for part in parts])
        (output * weights.split(rows)[rank]).sum().backward()
        (expected * weights).sum().backward()
        assert_close(output, expected.split(rows)[rank])
        assert_close(own.grad, whole.grad.split(rows)[rank])
    assert_close(ours.state_dict(), reference.state_dict())
    for parameter, expected in zip(ours.parameters(), reference.parameters()):
        assert_close(hvd.allreduce(parameter.grad, op=hvd.Sum), expected.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("joins", [False, True])
def test_ranks_with_two_values_one_and_none(rank, several, joins):
    norm, values = hvd.SyncBatchNorm(1, eps=0, momentum=1), [[1.0, 3.0], [5.0], []][rank]
    if values or not joins:
        own = torch.tensor(values).reshape(-1, 1).requires_grad_()
        output = norm(own)
        output.sum().backward()
        assert_close(output, (own - 3) / (8 / 3) ** 0.5)
        assert_close(own.grad, torch.zeros_like(own))
        assert_close([norm.running_mean.item(), norm.running_var.item()], [3.0, 4.0])
    hvd.join()


def test_half_precision_keeps_its_type():
    own = torch.tensor([[300.0], [500.0]], dtype=torch.bfloat16, requires_grad=True)
    output = hvd.SyncBatchNorm(1)(own)
    output.sum().backward()
    assert (output.dtype, output.flatten().tolist(), own.grad.dtype) == (
        own.dtype,
        [-1, 1],
        own.dtype,
    )
