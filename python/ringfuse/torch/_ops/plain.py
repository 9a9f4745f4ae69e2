"""Sends *plain* values: None, numbers, strings, tensors, and tuples, lists and dicts of those.

They travel as JSON and as the tensors' bytes. Unlike a pickle, that cannot make a rank run code.
"""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..._bytes import allgather_bytes
from ..._horovod.process_sets import global_process_set, world
from .._guard import scoped_name
from .broadcast import broadcast_, start_broadcast
from .rounds import collective


class Parcel:
    """Turns plain values into JSON's types and back, and holds their tensors meanwhile."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def pack(self, value: object) -> Any:
        """A dict in the result says which type it stands for. This waits for a tensor on a GPU."""
        if value is None or isinstance(value, (bool, str)):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            self.tensors.append(value.detach().cpu().contiguous())
            return {"tensor": [len(self.tensors) - 1, value.is_cpu]}
        if isinstance(value, torch.dtype):
            return {"dtype": _name_of(value)}
        if hasattr(value, "__array_interface__") and getattr(value, "ndim", None) == 0:
            # It is a scalar of NumPy's.
            return self.pack(cast(Any, value).item())
        if isinstance(value, Mapping):
            return {"dict": [self.pack(list(item)) for item in value.items()]}
        if isinstance(value, Sequence) and not isinstance(value, (bytes, bytearray)):
            items = [self.pack(each) for each in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        raise TypeError(
            f"a {type(value).__name__} cannot be sent to the other ranks. Use numbers, strings, "
            "dense tensors, and tuples, lists and dicts of those"
        )

    def unpack(self, packed: Any, device: torch.device) -> Any:
        """A tensor that was not on the sender's CPU arrives on `device`."""
        if isinstance(packed, list):
            return [self.unpack(each, device) for each in packed]
        if not isinstance(packed, dict):
            return packed
        [(kind, items)] = packed.items()
        if kind == "dtype":
            return _dtype_named(items)
        if kind == "tensor":
            index, was_on_host = items
            return self.tensors[index].to("cpu" if was_on_host else device)
        return {"tuple": tuple, "dict": dict}[kind](self.unpack(items, device))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"another rank has sent the type {name!r}, which this PyTorch lacks")
    return dtype


@collective("broadcast")
def broadcast_parcel(
    packed: Any, parcel: Parcel, root_rank: int, name: str | None = None
) -> tuple[Any, Parcel]:
    """The root's `packed`, which may be anything that JSON holds, and its parcel."""
    is_root = world().rank == root_rank
    metas = [(_name_of(each.dtype), each.shape) for each in parcel.tensors]
    text = bytearray(json.dumps([packed, metas]).encode() if is_root else b"")
    length = broadcast_(torch.tensor([len(text)], device="cpu"), root_rank, name)
    text = text or bytearray(int(length))
    _broadcast([torch.frombuffer(text, dtype=torch.uint8)], root_rank, name)
    if not is_root:
        packed, metas = json.loads(text)
        parcel = Parcel()
        for dtype, shape in metas:
            parcel.tensors.append(torch.empty(shape, dtype=_dtype_named(dtype), device="cpu"))
    _broadcast(parcel.tensors, root_rank, name)
    return packed, parcel


def _broadcast(tensors: list[Tensor], root_rank: int, name: str | None) -> None:
    for tensor in tensors:
        start_broadcast(tensor, root_rank, name, global_process_set, in_place=True).wait()


@collective("allgather")
def allgather_json(own: Any, name: str) -> list[Any]:
    """All ranks' values in rank order, as JSON gives them back. Joined ranks are left out."""
    everyone = allgather_bytes(world(), scoped_name("allgather", name), json.dumps(own).encode())
    return [json.loads(text) for text in everyone if text]
