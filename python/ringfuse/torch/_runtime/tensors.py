"""Turns PyTorch's tensors into addresses for the engine, and the engine's results into tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import overlapping

Tensors = Sequence[Tensor]

_INTEGERS = {f"{u}int{bits}": f"{u or 'i'}{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", **_INTEGERS}
# The types that the engine computes with, and its names for them. Old PyTorch lacks some of them.
NUMBERS = {getattr(torch, name): ours for name, ours in _NAMES.items() if hasattr(torch, name)}
_PARTS = {"complex32": "f16", "bcomplex32": "bf16", "complex64": "f32", "complex128": "f64"}
COMPLEX = {
    getattr(torch, it): f"complex {part}" for it, part in _PARTS.items() if hasattr(torch, it)
}
_TYPES = NUMBERS | COMPLEX
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_unwrapped = threading.local()


def describe(tensor: Tensor) -> tuple[str, int, Sequence[int]]:
    """A tensor from `prepare`, as the extension takes it."""
    return _TYPES.get(tensor.dtype) or _alias(tensor), tensor.data_ptr(), tensor.shape


def _alias(tensor: Tensor) -> str:
    """A type such as bool or an 8-bit float travels as integers. The ranks compare its name too."""
    return f"{str(tensor.dtype).removeprefix('torch.')} as u{8 * tensor.element_size()}"


def prepare(tensors: Tensors, must_copy: bool = False, on_host: bool = False) -> list[Tensor]:
    """Checks a call's tensors, and returns contiguous aliases or copies of them on one device.

    The engine takes one device in each call. In a group that mixes devices, the other tensors are
    copied to the group's first GPU. An alias keeps its memory even if someone assigns to the
    original's `.data`.
    """
    if not tensors:
        raise ValueError("the group has no tensors")
    if not must_copy and all(map(is_ready, tensors)):
        return [tensor.detach() for tensor in tensors]
    tensors = list(map(_checked, tensors))
    device = "cpu" if on_host else next((each.device for each in tensors if each.is_cuda), "cpu")
    moved = [tensor.detach().to(device) for tensor in tensors]
    return [copy(each) if must_copy or not _is_contiguous(each) else each for each in moved]


def is_ready(tensor: Tensor) -> bool:
    """Whether the tensor is of the commonest sort, for which `prepare` would only make an alias."""
    is_plain = type(tensor) in _PLAIN_CLASSES and tensor.layout is torch.strided
    is_host_array = is_plain and tensor.is_cpu and not tensor.is_nested
    return is_host_array and tensor.dtype in NUMBERS and _is_contiguous(tensor)


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError("the tensor is not dense. For a sparse one, use sparse_allreduce_async")
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        raise ValueError(f"tensors on {tensor.device} are not supported, only on the CPU and CUDA")
    plain = unwrap(tensor)
    if plain.numel() and _is_wrapper(plain):
        raise ValueError(f"a {type(tensor).__name__} has no memory of its own")
    return plain


def _is_wrapper(tensor: Tensor) -> bool:
    if type(tensor) in _PLAIN_CLASSES:
        return False
    # A wrapper has no storage, so its address is only its offset.
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size())


def unwrap(tensor: Tensor) -> Tensor:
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


def _is_contiguous(tensor: Tensor) -> bool:
    """Whether the memory holds the tensor's values, in order and aligned."""
    address = tensor.data_ptr()
    # Autograd's lazy zeros have no memory at all.
    is_lazy = tensor.is_conj() or tensor.is_neg() or (not address and tensor.numel())
    return tensor.is_contiguous() and not is_lazy and address % tensor.element_size() == 0


def copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def separate(tensors: list[Tensor]) -> list[Tensor]:
    """Replaces some tensors from `prepare` by copies, so that a call writes no byte twice."""
    for index in overlapping(list(map(describe, tensors))) if len(tensors) > 1 else []:
        tensors[index] = copy(tensors[index])
    return tensors


def write_back(tensor: Tensor, result: Tensor) -> Tensor:
    """Ends an in-place call on `tensor`, which may have worked on a copy."""
    if result.data_ptr() != tensor.data_ptr():
        overwrite(tensor, result)
    return tensor


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """This may run on another thread than the call, and so in another mode."""
    mode = torch.inference_mode() if tensor.is_inference() else torch.no_grad()
    with mode, torch._C.DisableTorchFunctionSubclass():
        tensor.copy_(values)


def allocate(stream: Any, length: int) -> tuple[int, Tensor]:
    """The address and the owner of a result on a GPU. The engine calls this on its own thread."""
    with torch.cuda.stream(stream):
        memory = torch.empty(length, dtype=torch.uint8, device=stream.device)
    return memory.data_ptr(), memory


def from_engine(memory: object, rows: int, input: Tensor) -> Tensor:
    """Makes a tensor with rows like those of `input`, from `allocate`'s memory or a capsule."""
    shape = (rows, *input.shape[1:])
    if 0 in shape:
        return input.new_empty(shape)
    flat = memory if isinstance(memory, Tensor) else torch.from_dlpack(memory)
    return input.new_empty(0).set_(flat.untyped_storage(), 0, shape)
