"""Turns the arguments of torch.distributed's operations into calls to the engine.

Each function submits one call. It returns an `Operation`, or anything else if the call
`is_blocking`. The engine compares the ranks' shapes and types. The checks here are those that only
PyTorch's conventions call for, such as one output for each rank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._ops.allreduce import run_allreduce, run_single
from .._ops.broadcast import run_broadcast
from .._ops.reduction import (
    Average,
    BitAnd,
    BitOr,
    BitXor,
    Max,
    Min,
    Product,
    ReduceOptions,
    Sum,
    check_types,
)
from .._ops.sparse_allreduce import start_sparse_allreduce
from .._runtime.guard import UNNAMED
from .._runtime.operations import Operation, submit
from .._runtime.process_sets import ProcessSet, communicator
from .._runtime.tensors import Tensors, copy, prepare, write_back

_BITWISE = {"BAND": BitAnd, "BOR": BitOr, "BXOR": BitXor}
_BY_NAME = {"SUM": Sum, "PREMUL_SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, **_BITWISE}
_OPS = {int(getattr(ReduceOp, name)): op for name, op in {**_BY_NAME, "PRODUCT": Product}.items()}
_PREMUL_SUM = int(ReduceOp.PREMUL_SUM)
# A bool travels as a byte, which must stay 0 or 1.
_BOOL_OPS = {Sum: Max, Product: Min}

Pairs = list[tuple[Tensor, list[int]]]


def _reduction(tensors: Tensors, op: Any) -> tuple[Tensors, ReduceOptions, Any]:
    """The tensors as the engine takes them, its options, and PREMUL_SUM's factor or None."""
    kind = int(op.op)
    ours, factor = _OPS[kind], op.__getstate__()[1] if kind == _PREMUL_SUM else None
    if tensors and tensors[0].dtype is torch.bool and ours != Average:
        tensors, ours = [each.view(torch.uint8) for each in tensors], _BOOL_OPS.get(ours, ours)
    return tensors, (ours, 1.0, 1.0, 0), factor


def allreduce(ranks: ProcessSet, is_blocking: bool, tensors: Tensors, op: Any) -> Any:
    tensors, options, factor = _reduction(tensors, op)
    if factor is not None:
        # Ranks may have different factors, whereas the engine's scales are the same on all.
        for tensor in tensors:
            tensor.detach().mul_(factor)
    if len(tensors) != 1:
        return run_allreduce(tensors, None, options, ranks, True, is_blocking)
    [tensor] = tensors
    if not tensor.is_sparse:
        return run_single(tensor, None, options, ranks, True, is_blocking)
    gathering = start_sparse_allreduce(tensor.coalesce(), None, options[0], ranks)

    def finish() -> None:
        with torch.no_grad():
            tensor.copy_(gathering.wait().coalesce())

    return Operation(gathering.handle, finish)


def reduce(ranks: ProcessSet, is_blocking: bool, tensor: Tensor, op: Any, root: int) -> Any:
    [tensor], options, factor = _reduction([tensor], op)
    comm, [own] = communicator(ranks), prepare([tensor if factor is None else tensor * factor])
    check_types([own], options[0])

    def finish(_: Pairs) -> None:
        if comm.rank == root:
            write_back(tensor, own)

    return submit(comm, (UNNAMED, "reduce", (options, root)), [own], [], is_blocking, finish)


def reduce_scatter_single(
    ranks: ProcessSet, is_blocking: bool, outputs: Tensors, inputs: Tensors, op: Any
) -> Any:
    """Each input has one output's worth of elements for each rank."""
    comm = communicator(ranks)
    _check_parts("input", inputs, "output", outputs, comm.size)
    outputs = _reduction(outputs, op)[0]
    inputs, options, factor = _reduction(inputs, op)
    inputs = prepare(inputs if factor is None else [each * factor for each in inputs])
    check_types(inputs, options[0])
    rows = [whole.view(comm.size, *part.shape) for whole, part in zip(inputs, outputs)]
    targets = [_apart_from(inputs, each) for each in prepare(outputs)]
    call = UNNAMED, "reducescatter", options
    return submit(comm, call, rows, targets, is_blocking, _writing_back(outputs, targets))


def reduce_scatter(
    ranks: ProcessSet, is_blocking: bool, output: Tensor, inputs: Tensors, op: Any
) -> Any:
    comm = communicator(ranks)
    _check_list("input", inputs, comm.size, comm.rank, output)
    if len({each.shape for each in inputs}) == 1:
        return reduce_scatter_single(ranks, is_blocking, [output], [torch.stack([*inputs])], op)
    # The engine's shares are even. So uneven ones are reduced in full, and each rank keeps its own.
    copies = [copy(each) for each in inputs]
    reducing = allreduce(ranks, False, copies, op)

    def finish() -> None:
        reducing.wait()
        _fill(output, copies[comm.rank])

    return Operation(reducing.handle, finish)


def broadcast(ranks: ProcessSet, is_blocking: bool, tensor: Tensor, root: int) -> Any:
    return run_broadcast(tensor, root, None, ranks, True, is_blocking)


def all_gather_single(
    ranks: ProcessSet, is_blocking: bool, outputs: Tensors, inputs: Tensors
) -> Any:
    comm = communicator(ranks)
    _check_parts("output", outputs, "input", inputs, comm.size)
    targets = prepare(outputs)
    # FSDP's input is a view of its output.
    rows = [_apart_from(targets, each)[None] for each in prepare(inputs)]
    call = UNNAMED, "allgather", None
    return submit(comm, call, rows, targets, is_blocking, _writing_back(outputs, targets))


def gather(
    ranks: ProcessSet,
    is_blocking: bool,
    lists: Sequence[Tensors],
    inputs: Tensors,
    root: int | None,
) -> Any:
    """Gathers each input into its list, on the root or, if that is None, on all ranks."""
    comm, rows = communicator(ranks), prepare(inputs)
    if root in (None, comm.rank):
        if len(lists) != len(inputs):
            raise ValueError(f"there are {len(inputs)} inputs but {len(lists)} lists of outputs")
        for outputs, own in zip(lists, inputs):
            _check_list("output", outputs, comm.size, comm.rank, own)
    # With even shapes the engine can compare them. Only a gather's root knows whether they are
    # even.
    is_even = root is None and all(len({each.shape for each in it}) == 1 for it in lists)
    rows = [each[None] if is_even else each.view(-1) for each in rows]

    def finish(pairs: Pairs) -> None:
        for outputs, (gathered, counts) in zip(lists, pairs):
            _fill_from_ranks(outputs, gathered.split(counts))

    call = (UNNAMED, "allgather", None) if root is None else (UNNAMED, "gather", root)
    return submit(comm, call, rows, [], is_blocking, finish)


def scatter(
    ranks: ProcessSet, is_blocking: bool, output: Tensor, inputs: Tensors, root: int
) -> Any:
    comm, targets = communicator(ranks), prepare([output])
    call, finish = (UNNAMED, "scatter", root), _writing_back([output], targets)
    if comm.rank != root:
        return submit(comm, call, targets, [], is_blocking, finish)
    _check_list("input", inputs, comm.size, root, output)
    whole = torch.stack(prepare(inputs))
    return submit(comm, call, [whole], targets, is_blocking, finish)


def all_to_all_single(
    ranks: ProcessSet,
    is_blocking: bool,
    output: Tensor,
    input: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
) -> Any:
    comm, [own] = communicator(ranks), prepare([input])
    target = _apart_from([own], prepare([output])[0])
    rows = output_splits or [len(output) // comm.size] * comm.size
    if len(rows) != comm.size or sum(rows) != len(output):
        raise ValueError(
            f"the splits {rows} do not divide {len(output)} rows among {comm.size} ranks"
        )
    expected = [count * math.prod(output.shape[1:]) for count in rows]

    def finish(_: Pairs) -> None:
        received = [count * math.prod(own.shape[1:]) for count in operation.handle.counts()]
        _check_received(expected, received)
        write_back(output, target)

    call = UNNAMED, "alltoall", list(input_splits) or None
    operation: Operation = submit(comm, call, [own], [target], False, finish)
    return operation


def all_to_all(ranks: ProcessSet, is_blocking: bool, outputs: Tensors, inputs: Tensors) -> Any:
    comm = communicator(ranks)
    _check_list("input", inputs, comm.size, comm.rank, None)
    _check_list("output", outputs, comm.size, comm.rank, inputs[comm.rank])

    def finish(pairs: Pairs) -> None:
        [(received, counts)] = pairs
        _fill_from_ranks(outputs, received.split(counts))

    whole = torch.cat([each.view(-1) for each in prepare(inputs)])
    call = UNNAMED, "alltoall", [each.numel() for each in inputs]
    return submit(comm, call, [whole], [], is_blocking, finish)


def barrier(ranks: ProcessSet, is_blocking: bool) -> Any:
    """The engine's own barrier has no place in the order, so it could not mismatch a call."""
    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
    return run_single(nothing, None, (Sum, 1.0, 1.0, 0), ranks, True, is_blocking)


def transfer(
    ranks: ProcessSet, is_blocking: bool, tensor: Tensor, kind: str, peer: int | None, tag: int
) -> Any:
    """A "send" or a "receive"."""
    if tag < 0:
        raise ValueError(f"a tag cannot be negative, as {tag} is")
    own = prepare([tensor])
    finish = _writing_back([tensor] if kind == "receive" else [], own)
    return submit(communicator(ranks), (UNNAMED, kind, (peer, tag)), own, [], is_blocking, finish)


def _writing_back(tensors: Tensors, targets: Tensors) -> Any:
    return lambda _: list(map(write_back, tensors, targets))


def _apart_from(others: Tensors, tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it has memory in common with the others. All are contiguous."""

    def span(each: Tensor) -> tuple[int, int]:
        return each.data_ptr(), each.data_ptr() + each.numel() * each.element_size()

    start, end = span(tensor)
    overlaps = any(start < their_end and theirs < end for theirs, their_end in map(span, others))
    return copy(tensor) if overlaps else tensor


def _fill(output: Tensor, values: Tensor) -> None:
    output.detach().copy_(values.view(output.shape))


def _fill_from_ranks(outputs: Tensors, parts: Tensors) -> None:
    _check_received([each.numel() for each in outputs], [each.numel() for each in parts])
    for output, part in zip(outputs, parts):
        _fill(output, part)


def _check_received(expected: list[int], received: list[int]) -> None:
    for rank, (ours, theirs) in enumerate(zip(expected, received)):
        if ours != theirs:
            raise torch.distributed.DistBackendError(
                f"rank {rank} of the group sent {theirs} elements, but this rank expected {ours}"
            )


def _check_parts(whole: str, wholes: Tensors, part: str, parts: Tensors, size: int) -> None:
    if len(wholes) != len(parts):
        raise ValueError(f"there are {len(wholes)} {whole}s but {len(parts)} {part}s")
    for large, small in zip(wholes, parts):
        if large.dtype != small.dtype or large.numel() != size * small.numel():
            raise RuntimeError(
                f"the {part} has {small.numel()} elements of {small.dtype}, so the {whole} needs "
                f"{size} times as many, but it has {large.numel()} of {large.dtype}"
            )


def _check_list(role: str, tensors: Tensors, size: int, rank: int, own: Tensor | None) -> None:
    """Checks a list with one tensor for each rank. This rank's must have the elements of `own`."""
    if len(tensors) != size:
        raise RuntimeError(f"the {role} list has {len(tensors)} tensors for {size} ranks")
    own = tensors[rank] if own is None else own
    if any(each.dtype != own.dtype for each in tensors) or tensors[rank].numel() != own.numel():
        listed = tensors[rank]
        raise RuntimeError(
            f"this rank's tensor is {own.dtype}{list(own.shape)}, but the {role} list has "
            f"{listed.dtype}{list(listed.shape)} for it"
        )
