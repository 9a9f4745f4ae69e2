"""Makes a GradScaler decide alike on all ranks whether to skip a step.

The scaler decides from the gradients, which are usually reduced by then. They are not if a step has
fewer backward passes than usual, or than it has on another rank, or if the script has assigned
them, or with Adasum. The scaler offers no hook, so this module wraps its two methods that read
gradients.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._native import active_reducers
from .backward import hooks, own_sets
from .gradient import parameters_of


@functools.cache
def hook_grad_scaler() -> None:
    # Before release 2.3, PyTorch has the class only for CUDA.
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    plain_unscale, plain_step = scaler.unscale_, scaler.step

    @functools.wraps(plain_unscale)
    def unscale_(self: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        _prepare(self, optimizer)
        return plain_unscale(self, optimizer, *arguments, **options)

    @functools.wraps(plain_step)
    def step(self: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        # For any other optimizer, the scaler's `step` calls `unscale_`.
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            _prepare(self, optimizer)
        return plain_step(self, optimizer, *arguments, **options)

    scaler.unscale_, scaler.step = unscale_, step


def _prepare(scaler: Any, optimizer: Any) -> None:
    """`optimizer` may be a wrapper around ours, so ours is found through the parameters."""
    if scaler.is_enabled():
        known = [hooks[each] for each in parameters_of(optimizer) if each in hooks]
        for reducer in active_reducers(known, own_sets()):
            if stepper := reducer.stepper():
                stepper.before_scaler(scaler)
