"""Tensors as the library takes and returns them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .._native import _Group, _Outputs

_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
NUMBERS = {getattr(torch, name): ours for name, ours in _NAMES.items() if hasattr(torch, name)}
# A complex number travels as its two parts. Other types of one byte, such as bool, are only moved.
_PARTS = {torch.complex32: "f16", torch.complex64: "f32", torch.complex128: "f64"}
_ORDINARY = (Tensor, torch.nn.Parameter)


def check(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError("the tensor is not dense. For a sparse one, use sparse_allreduce_async")
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        raise ValueError(f"tensors on {tensor.device} are not supported, only on the CPU and CUDA")
    if tensor.dtype not in NUMBERS and tensor.dtype not in _PARTS and tensor.element_size() > 1:
        raise ValueError(f"tensors of {tensor.dtype} are not supported")
    # Such as a DTensor or a fake tensor.
    if type(tensor) is not Tensor and tensor.numel() and not tensor.data_ptr():
        raise ValueError(f"a {type(tensor).__name__} has no memory of its own")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is flat, on the CPU and of numbers, and so needs no `check`."""
    return (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.dtype in NUMBERS
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and _is_flat(tensor)
    )


def _is_flat(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not is_lazy and tensor.data_ptr() % tensor.element_size() == 0


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def flat(tensor: Tensor) -> Tensor:
    """An alias if the elements lie in memory as they are, in order, and else a copy.

    Unlike the tensor, an alias keeps its memory when someone assigns to `.data`.
    """
    return tensor.detach() if _is_flat(tensor) else copy(tensor)


class Parcel:
    """Flat tensors of one type on one device. On a GPU they are ordered on its current stream."""

    __slots__ = ("dtype", "stream", "tensors")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.dtype = tensors, tensors[0].dtype
        self.stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None

    def lend(self) -> _Group:
        gpu = self.stream and (self.stream.device.index, self.stream.cuda_stream)
        if self.dtype in _PARTS:
            pairs = [(tensor, tensor.data_ptr(), (*tensor.shape, 2)) for tensor in self.tensors]
            return pairs, _PARTS[self.dtype], gpu
        lent = [(tensor, tensor.data_ptr(), tensor.shape) for tensor in self.tensors]
        return lent, NUMBERS.get(self.dtype, "u8"), gpu

    def adopt(self, outputs: _Outputs) -> list[tuple[Tensor, list[int]]]:
        """The new tensors that an operation has made, each with the rows from each rank."""
        return [(self._adopt(memory, shape), counts) for memory, shape, counts in outputs]

    def _adopt(self, memory: object, shape: list[int]) -> Tensor:
        shape = shape[:-1] if self.dtype in _PARTS else shape
        if self.stream is None:
            if 0 in shape:
                return self.tensors[0].new_empty(shape)
            storage = torch.from_dlpack(memory).untyped_storage()
            return self.tensors[0].new_empty(0).set_(storage, 0, shape)
        # The library frees its memory on this stream, and makes this device the current one to do
        # so. PyTorch's own memory can be used on any stream.
        current = torch.cuda.current_stream(self.stream.device)
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
            result = self.tensors[0].new_empty(shape)
            result.view(-1).view(torch.uint8).copy_(torch.from_dlpack(memory))
        if current != self.stream:
            current.wait_stream(self.stream)
            result.record_stream(current)
        return result
