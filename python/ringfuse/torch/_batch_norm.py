"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from .._horovod.process_sets import global_process_set, world
from .._native import set_round_owed
from ._ops.allgather import start_allgather
from ._ops.allreduce import start_one
from ._ops.reduction import Reduction, Sum
from ._ops.rounds import collective


class SyncBatchNorm(_BatchNorm):
    """In training, takes its statistics from all ranks that have not joined.

    A rank's batch may be empty. In evaluation mode this is a plain batch norm, which does not
    communicate.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2 dimensions, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or world().size == 1:
            return super().forward(input)
        count, mean, variance = self._statistics(input.detach())
        if self.track_running_stats:
            self.num_batches_tracked += 1
            rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            # The running mean is left alone if there are no values, and the running variance if
            # there are fewer than two.
            self.running_mean += rate * (count > 0) * (mean - self.running_mean)
            self.running_var += rate * (count > 1) * (unbiased - self.running_var)
        scale = (variance + self.eps).rsqrt()
        return _Normalise.apply(input, self.weight, self.bias, count, mean, scale)

    @collective("allgather")
    def _statistics(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The count, the mean and the biased variance of each channel, over all ranks."""
        self._check_input_dim(input)
        precise = input.to(torch.promote_types(input.dtype, torch.float32))
        own = precise.new_zeros((3, input.shape[1]), dtype=torch.float64)
        if input.numel():
            own[0] = input.numel() // input.shape[1]
            own[2], own[1] = torch.var_mean(precise, _other_dims(input), correction=0)
        [(gathered, _)] = start_allgather([own[None]], None, global_process_set).wait()
        counts, means, variances = gathered.unbind(1)
        count = counts.sum(0)
        weights = counts / count.clamp(min=1)
        mean = (weights * means).sum(0)
        variance = (weights * (variances + (means - mean).square())).sum(0)
        return count.to(precise.dtype), mean.to(precise.dtype), variance.to(precise.dtype)


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _along_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


class _Normalise(torch.autograd.Function):
    """Normalises with given statistics. The backward pass differentiates those too."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        scale: Tensor,
    ) -> Tensor:
        gain = scale if weight is None else scale * weight
        ctx.save_for_backward(input, count, mean, scale, gain)
        output = (input - _along_channels(mean, input)).mul_(_along_channels(gain, input))
        if bias is not None:
            output += _along_channels(bias, input)
        return output.to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @collective("allreduce")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Only the gradient of the input needs the other ranks.
        set_round_owed(ctx.needs_input_grad[0])
        input, count, mean, scale, gain = ctx.saved_tensors
        normal = (input - _along_channels(mean, input)).mul_(_along_channels(scale, input))
        gradient, dims = gradient.to(normal.dtype), _other_dims(input)
        of_weight, of_bias, of_input = (gradient * normal).sum(dims), gradient.sum(dims), None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([of_weight, of_bias])
            start_one(sums, None, Reduction(Sum), global_process_set, in_place=True).wait()
            slope, offset = (_along_channels(each, input) for each in sums / count.clamp(min=1))
            of_input = (gradient - offset - normal * slope) * _along_channels(gain, input)
        results = zip([of_input, of_weight, of_bias], ctx.needs_input_grad)
        return *(result if is_needed else None for result, is_needed in results), None, None, None
