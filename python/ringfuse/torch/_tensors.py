"""Lends PyTorch's tensors to the extension, and turns its results into tensors.

No other module knows about layouts or subclasses. The extension itself lends the *plain* tensors:
contiguous real numbers.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Union

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._native import (
    Array,
    Gathered,
    Staged,
    lend_all_plain,
    lend_plain,
    overlapping,
    stage_plain,
    wait_until_written,
)
from ._streams import Stream

Tensors = Sequence[Tensor]
Shape = Sequence[int]
Operand = Union[Array, Staged]

_FLOATS = "float16 bfloat16 float32 float64"
_INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
# The types that the engine computes with. Old PyTorch lacks some of them.
NUMBERS = {
    getattr(torch, name) for name in f"{_FLOATS} {_INTEGERS}".split() if hasattr(torch, name)
}
# Any other real type, such as bool or an 8-bit float, travels as integers of its size.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_HOST = torch.device("cpu")
_unwrapped = threading.local()


def lend(tensor: Tensor, stream: Stream | None, shape: Shape | None = None) -> Operand:
    """The tensor's own memory, or else a copy, for a call on the stream's device or the host."""
    if array := lend_plain(tensor, stream, shape):
        return array
    tensor = checked(tensor)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    array = _describe(tensor, shape)
    if array.is_contiguous and not is_lazy and tensor.device == _device_of(stream):
        return array
    return stage([tensor], stream, tensor.shape if shape is None else shape)


def lend_group(
    tensors: Tensors, stream: Stream | None, shapes: Sequence[Shape] | None = None
) -> list[Operand]:
    """Lends all tensors of one call. Of two that overlap, the one that starts later is copied."""
    if (arrays := lend_all_plain(tensors, stream, shapes)) is not None:
        return arrays
    wanted: Sequence[Shape | None] = shapes or [None] * len(tensors)
    operands = [lend(tensor, stream, shape) for tensor, shape in zip(tensors, wanted)]
    for index in overlapping(operands):
        shape = shapes[index] if shapes else tensors[index].shape
        operands[index] = stage([tensors[index]], stream, shape)
    return operands


def stage(
    tensors: Tensors,
    stream: Stream | None,
    shape: Shape,
    is_read: bool = True,
    factor: float | Tensor | None = None,
    into: Tensors | None = None,
) -> Staged:
    """One contiguous copy of all elements of tensors of one type, perhaps times a `factor`.

    If the call writes to the copy, its result goes back to the tensors, or `into` others.
    """
    is_plain_copy = stream is None and factor is None and into is None
    if is_plain_copy and (staged := stage_plain(tensors, shape, is_read)):
        return staged
    sources = list(map(checked, tensors))
    targets = sources if into is None else list(map(checked, into))

    def load() -> Array:
        whole = torch.empty(shape, dtype=sources[0].dtype, device=_device_of(stream))
        if is_read:
            for part, source in zip(_parts(whole, sources), sources):
                part.copy_(source)
        return _describe(whole if factor is None else whole.mul_(factor))

    def store(whole: Tensor) -> None:
        for part, target in zip(_parts(whole, targets), targets):
            overwrite(target, part)

    covered = sources if into is None else sources + targets
    return Staged(list(map(_describe, covered)), load, store if targets else None)


def _parts(whole: Tensor, tensors: Tensors) -> list[Tensor]:
    flat = whole.view(-1).split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(flat, tensors)]


def stage_part(sparse: Tensor, part: Callable[[], Tensor]) -> Staged:
    """A part of a sparse tensor, such as its values, as it is when the call is submitted."""
    return Staged([identity_of(sparse)], lambda: _describe(part().contiguous()))


def identity_of(sparse: Tensor) -> Array:
    """A result replaces a sparse tensor's memory, so a byte of the object stands for that."""
    return Array(ctypes.c_char.from_address(sparse._cdata), sparse)


def _describe(tensor: Tensor, shape: Shape | None = None) -> Array:
    """The memory of a tensor from `checked`, whatever its strides."""
    if tensor.is_complex():
        pairs = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
        return Array(to_dlpack(pairs), tensor, shape, has_pairs=True)
    if tensor.dtype in NUMBERS:
        return Array(to_dlpack(tensor), tensor, shape)
    carrier = tensor.view(_CARRIERS[tensor.element_size()])
    return Array(to_dlpack(carrier), tensor, shape, alias=str(tensor.dtype).removeprefix("torch."))


def checked(tensor: Tensor) -> Tensor:
    """An alias of the tensor that holds the values. It keeps its memory, and has no gradient."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError("the tensor is not dense. For a sparse one, use sparse_allreduce_async")
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        raise ValueError(f"tensors on {tensor.device} are not supported, only on the CPU and CUDA")
    if type(tensor) in _PLAIN_CLASSES:
        return tensor.detach()
    plain = _unwrap(tensor)
    if not _is_wrapper(plain):
        return plain.detach()
    if plain.numel():
        raise ValueError(f"a {type(tensor).__name__} has no memory of its own")
    return torch.empty(plain.shape, dtype=plain.dtype, device=plain.device)


def _is_wrapper(tensor: Tensor) -> bool:
    if type(tensor) in _PLAIN_CLASSES:
        return False
    # A wrapper has no storage, so its address is only its offset.
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size())


def _unwrap(tensor: Tensor) -> Tensor:
    """The tensor that holds the values, if this one is a subclass that only wraps another.

    The output of a tensor-parallel layer is an example. The subclass is asked to run an operator,
    which notes what it is given. A subclass that cannot stand for one plain tensor, such as a
    DTensor, is returned as it is.
    """
    if not _is_wrapper(tensor):
        return tensor
    found = _unwrapped.tensors = list[Tensor]()
    try:
        _unwrapping_library()
        with torch.no_grad():
            torch.ops.ringfuse.unwrap.default(tensor)
    except Exception:
        return tensor
    finally:
        del _unwrapped.tensors
    is_whole = [(each.shape, each.dtype) for each in found] == [(tensor.shape, tensor.dtype)]
    return found[0] if is_whole else tensor


@functools.cache
def _unwrapping_library() -> Any:
    library = torch.library.Library("ringfuse", "FRAGMENT")
    library.define("unwrap(Tensor tensor) -> ()")
    library.impl("unwrap", lambda it: _unwrapped.tensors.append(it), "CompositeExplicitAutograd")
    return library


def snapshot(tensor: Tensor) -> Tensor:
    """A contiguous copy, made once the calls in flight that write to the tensor have ended."""
    array = lend_plain(tensor)
    source = tensor.detach() if array else checked(tensor)
    wait_until_written([array or _describe(source)])
    return source.clone(memory_format=torch.contiguous_format)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """This may run on another thread than the call, and so in another mode."""
    if type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_inference()):
        tensor.copy_(values)
        return
    mode = torch.inference_mode() if tensor.is_inference() else torch.no_grad()
    with mode, torch._C.DisableTorchFunctionSubclass():
        tensor.copy_(values)


def from_engine(gathered: Gathered, like: Tensor) -> Tensor:
    """A result whose rows, type and device are like those of a tensor from `checked`."""
    shape = (sum(gathered.counts), *like.shape[1:])
    if 0 in shape:
        return like.new_empty(shape)
    memory = gathered.memory
    if not isinstance(memory, Tensor):
        return like.new_empty(0).set_(torch.from_dlpack(memory).untyped_storage(), 0, shape)
    result = like.new_empty(0, device=memory.device).set_(memory.untyped_storage(), 0, shape)
    return result.to(like.device)


def _device_of(stream: Stream | None) -> torch.device:
    return _HOST if stream is None else stream.device
