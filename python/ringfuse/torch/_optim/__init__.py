"""Reducing gradients and weights, for optimizers and for `DistributedDataParallel`.

`optimizer` and `local_sgd` are the two public optimizers, and `wrapper` makes their classes. The
hooks of `backward` tell each parameter's `Gradient` what autograd does. They then have the process
set's `Reducer` agree with the other ranks on what to reduce, which `transfers` carries out.
"""
