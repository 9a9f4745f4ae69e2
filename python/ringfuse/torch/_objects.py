"""Sending Python objects, and the state of models and optimizers. Only this module unpickles."""

from __future__ import annotations

import importlib
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ._blocking import broadcast_, join
from ._errors import failure
from ._handles import Operation
from ._movement import start_allgather, start_broadcast
from ._process_sets import ProcessSet, global_process_set, world


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor], root_rank: int
) -> None:
    """Gives a `state_dict()`, `named_parameters()` or `parameters()` the root's values."""
    if not isinstance(params, Iterable) or isinstance(params, (str, Tensor)):
        raise ValueError(f"expected a state_dict or parameters, not {type(params).__name__}")
    items = params.items() if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (None, item) for item in items]
    operations, seen = [], set()
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}. Use broadcast_object for it")
    for name, tensor in named:
        # Tied weights are listed under each of their names.
        memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        if memory not in seen or not tensor.numel():
            operations.append(start_broadcast(tensor, root_rank, name, global_process_set, True))
        seen.add(memory)
    _wait_all(operations)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives all ranks the root's state, and options such as the rate. `model` is not needed."""
    is_root = world().rank == root_rank
    state = broadcast_state(optimizer.state_dict() if is_root else None, root_rank)
    if not is_root:
        optimizer.load_state_dict(state)


def join_and_sync(*holders: Any) -> int:
    """`join`, then gives all ranks the state of the one with the newest weights, and returns it.

    `holders` are models, optimizers, and anything else with `state_dict` and `load_state_dict`.
    """
    last = join()
    is_root = world().rank == last
    states = broadcast_state([each.state_dict() for each in holders] if is_root else None, last)
    if not is_root:
        for holder, state in zip(holders, states):
            holder.load_state_dict(state)
    return last


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's object, which is pickled."""
    return pickle.loads(_broadcast_bytes(lambda: _pickled(obj), root_rank, name, process_set))


def _broadcast_bytes(
    make: Callable[[], bytes], root_rank: int, name: str | None, process_set: ProcessSet
) -> bytearray:
    """What `make` returns on the root. If it raises an exception, so do the other ranks."""
    data = bytearray()
    try:
        if world().rank == root_rank:
            data += make()
    finally:
        length = torch.tensor([len(data)], device="cpu")
        broadcast_(length, root_rank, name and f"{name}.length", process_set)
    if not length:
        raise failure(f"rank {root_rank} cannot pickle what it was to broadcast")
    data = data or bytearray(int(length))
    broadcast_(_as_tensor(data), root_rank, name and f"{name}.bytes", process_set)
    return data


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """All ranks' objects, which are pickled, in rank order. Ranks that have joined are left out."""
    try:
        data = _as_tensor(bytearray(_pickled(obj)))
    except Exception:
        with Operation("allgather", name, process_set):
            raise
    [(gathered, counts)] = start_allgather([data], name, process_set).wait()
    received = bytearray(len(gathered))
    _as_tensor(received).copy_(gathered)
    stream = io.BytesIO(received)
    return [pickle.loads(stream.read(count)) for count in counts if count]


def broadcast_state(state: Any, root_rank: int) -> Any:
    """Like `broadcast_object`, but dense tensors travel as tensors, and arrive on the own GPU."""
    tensors: list[Tensor] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, outline: tuple[torch.Size, torch.dtype, str]) -> Tensor:
            tensors.append(torch.empty(outline[0], dtype=outline[1], device=outline[2]))
            return tensors[-1]

    data = _broadcast_bytes(lambda: _pickled(state, tensors), root_rank, None, global_process_set)
    if world().rank != root_rank:
        state = Unpickler(io.BytesIO(data)).load()
    _wait_all(
        [start_broadcast(each, root_rank, None, global_process_set, True) for each in tensors]
    )
    return state


def _pickled(obj: object, tensors: list[Tensor] | None = None) -> bytes:
    """With `tensors`, the object's dense tensors go there, and only their outlines are pickled."""

    def dump(base: Any) -> bytes:
        stream, found = io.BytesIO(), []

        def take(_: object, value: object) -> object:
            if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
                return None
            found.append(value)
            return value.shape, value.dtype, value.device.type

        type("Pickler", (base,), {} if tensors is None else {"persistent_id": take})(stream).dump(
            obj
        )
        if tensors is not None:
            tensors.extend(found)
        return stream.getvalue()

    try:
        return dump(pickle.Pickler)
    except (AttributeError, pickle.PicklingError):
        # A lambda or a local class has no name by which the other ranks could find it.
        return dump(importlib.import_module("cloudpickle").Pickler)


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _wait_all(operations: list[Operation]) -> None:
    """None is left in flight after one has failed."""
    for operation in operations:
        operation.conclude()
    for operation in operations:
        operation.wait()
