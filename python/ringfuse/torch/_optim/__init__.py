"""Reducing gradients and weights, for optimizers and for `DistributedDataParallel`.

The extension decides what is reduced, when, and whether the ranks agree. `backward` and `wrapper`
tell it what autograd and the optimizers do. `gradient` and `reductions` do what it asks of tensors,
and `replica` gives it the weights and settings that the ranks compare.
"""
