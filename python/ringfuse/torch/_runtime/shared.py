"""Tensors in memory that the other ranks of this host can map."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .process_sets import world


def shared_tensor(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Zeros on the CPU, which the ranks of one host can read from each other without a copy."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    memory = torch.from_dlpack(world().shared_buffer(like.numel() * like.element_size()))
    return like.new_empty(0, device="cpu").set_(memory.untyped_storage(), 0, like.shape)
