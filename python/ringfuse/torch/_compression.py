"""Compressors, which give tensors a narrower type on their way between ranks.

For the built-in compressors the engine normally converts the values itself, and the methods here
are not called. `delegate_compression` in `_ops/allreduce.py` decides.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    """What `compression=` takes. `decompress` gets the second value that `compress` returned."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any, /) -> Tensor: ...


class NoneCompressor:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: None) -> Tensor:
        return tensor


class FP16Compressor:
    dtype = torch.float16

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        return tensor.to(cls.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    dtype = torch.bfloat16


class Compression:
    """The compressors that are built in. They leave integers as they are."""

    none: Compressor = NoneCompressor
    fp16: Compressor = FP16Compressor
    bf16: Compressor = BF16Compressor
