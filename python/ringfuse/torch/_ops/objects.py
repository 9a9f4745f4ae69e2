"""Sends Python objects, and the state of models and optimizers. No other module unpickles."""

from __future__ import annotations

import importlib
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._bytes import allgather_bytes
from ..._horovod.handles import Call
from ..._horovod.process_sets import ProcessSet, communicator, global_process_set, world
from .._guard import refuse_tracing, scoped_name
from .broadcast import broadcast_, start_broadcast
from .rounds import collective


@collective("broadcast.object")
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """A copy of the root's object, which travels pickled."""
    name = None if name is None else f"object.{name}"
    data = bytearray(_pickle(obj) if world().rank == root_rank else b"")
    length = broadcast_(torch.tensor([len(data)], device="cpu"), root_rank, name, process_set)
    data = data or bytearray(int(length))
    as_tensor = torch.frombuffer(data, dtype=torch.uint8)
    start_broadcast(as_tensor, root_rank, name, process_set, in_place=True).wait()
    return pickle.loads(data)


@collective("allgather")
def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """All ranks' objects in rank order, which travel pickled. Joined ranks are left out."""
    refuse_tracing("allgather_object")
    everyone = allgather_bytes(
        communicator(process_set), scoped_name("allgather", name), _pickle(obj)
    )
    return [pickle.loads(data) for data in everyone if data]


@collective("broadcast")
def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor], root_rank: int
) -> None:
    """Gives a `state_dict()`, `named_parameters()` or `parameters()` the root's values."""
    if not isinstance(params, Iterable) or isinstance(params, (str, Tensor)):
        raise ValueError(f"expected a state_dict or parameters, not {type(params).__name__}")
    named, seen = [], set()
    for item in params.items() if isinstance(params, Mapping) else params:
        name, tensor = item if isinstance(item, tuple) else (None, item)
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}. Use broadcast_object for it")
        # Tied weights are listed under each of their names, and are sent under the first.
        memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        if memory not in seen or not tensor.numel():
            named.append((name, tensor))
        seen.add(memory)
    _broadcast_all(named, root_rank, global_process_set)


@collective("broadcast")
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives all ranks the root's state, and options such as the rate. `model` is ignored."""
    is_split = getattr(optimizer, "_is_state_split", None)
    if is_split is not None and broadcast_object(is_split, root_rank):
        optimizer.consolidate_state_dict()
    save = getattr(optimizer, "_state_dict_for_all", optimizer.state_dict)
    broadcast_state(save, optimizer.load_state_dict, root_rank)


def broadcast_state(
    save: Callable[[], Any],
    load: Callable[[Any], object],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Passes what `save` returns on the root to `load` on the other ranks.

    The state is pickled without its dense tensors, which travel as tensors. A CUDA tensor arrives
    on each rank's current GPU. The caller must be decorated with `collective`.
    """
    is_root, tensors = world().rank == root_rank, list[Tensor]()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, meta: tuple[torch.Size, torch.dtype, str]) -> Tensor:
            tensors.append(torch.empty(meta[0], dtype=meta[1], device=meta[2]))
            return tensors[-1]

    data = broadcast_object(
        _pickle(save(), tensors) if is_root else None, root_rank, None, process_set
    )
    state = None if is_root else Unpickler(io.BytesIO(data)).load()
    _broadcast_all([(None, tensor) for tensor in tensors], root_rank, process_set)
    if not is_root:
        load(state)


def _broadcast_all(
    named: list[tuple[str | None, Tensor]], root_rank: int, process_set: ProcessSet
) -> None:
    """Broadcasts tensors in place. After an error, none of them is left in flight."""
    # A rank that has failed before this point cannot know the others' tensors, so all ranks first
    # make one unnamed call, which that rank refuses. Its shape holds the number of tensors.
    count = torch.empty((0, len(named)), dtype=torch.uint8, device="cpu")
    agreement = start_broadcast(count, root_rank, None, process_set, True, will_wait=False)
    operations, errors = [], list[BaseException]()
    # The other ranks start every tensor, so this rank must go on after an interrupt or an error
    # too.
    try:
        agreement.wait()
    except BaseException as error:
        if agreement.has_ended:
            raise
        errors.append(error)
    for name, tensor in named:
        try:
            operations.append(_start_broadcast(tensor, root_rank, name, process_set))
        except BaseException as error:
            errors.append(error)
    for operation in operations if agreement.has_ended else []:
        try:
            operation.wait()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


@collective("broadcast")
def _start_broadcast(
    tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet
) -> Call:
    return start_broadcast(tensor, root_rank, name, process_set, True, will_wait=False)


def _pickle(obj: object, tensors: list[Tensor] | None = None) -> bytes:
    """With `tensors`, the dense tensors go to that list, and only their metadata is pickled."""

    def persistent_id(_: object, value: object) -> object:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        found.append(value)
        return value.shape, value.dtype, value.device.type

    def dump(base: Any) -> bytes:
        found.clear()
        stream, methods = io.BytesIO(), {} if tensors is None else {"persistent_id": persistent_id}
        type("Pickler", (base,), methods)(stream).dump(obj)
        return stream.getvalue()

    found = [] if tensors is None else tensors
    try:
        return dump(pickle.Pickler)
    except (AttributeError, pickle.PicklingError):
        # A lambda or a local class has no name by which the other ranks could find it.
        return dump(importlib.import_module("cloudpickle").Pickler)
