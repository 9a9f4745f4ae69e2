"""Turns the arguments of torch.distributed's operations into calls to the engine.

Each function submits one call. It returns an `Operation`, or anything else if the call
`is_blocking`. The engine compares the ranks' shapes and types. The checks here are those that only
PyTorch's conventions call for, such as one output for each rank. A call that fails changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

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
from .._runtime.operations import Operation, submit, submit_ready
from .._runtime.tensors import Tensors, copy, is_ready, overwrite, prepare, separate, write_back
from .errors import ArgumentError
from .order import Order

_BITWISE = {"BAND": BitAnd, "BOR": BitOr, "BXOR": BitXor}
_BY_NAME = {"SUM": Sum, "PREMUL_SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, **_BITWISE}
_OPS = {int(getattr(ReduceOp, name)): op for name, op in {**_BY_NAME, "PRODUCT": Product}.items()}
_PREMUL_SUM = int(ReduceOp.PREMUL_SUM)
# A bool travels as a byte, which must stay 0 or 1.
_BOOL_OPS = {Sum: Max, Product: Min}

Pairs = list[tuple[Tensor, list[int]]]


def only(tensors: Tensors) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"ringfuse takes one tensor from each process, not {len(tensors)}")
    return tensors[0]


def _terms(tensors: Tensors, op: Any) -> tuple[list[Tensor], ReduceOptions]:
    """This rank's terms of a reduction, from `prepare`, and the engine's options."""
    kind, terms = int(op.op), prepare(tensors)
    ours = _OPS[kind]
    if kind == _PREMUL_SUM:
        if not all(each.is_floating_point() or each.is_complex() for each in terms):
            raise ValueError(f"PREMUL_SUM needs floats, but the tensor is {terms[0].dtype}")
        # Ranks may have different factors, whereas the engine's scales are the same on all.
        factor = op.__getstate__()[1]
        terms = [
            copy(each).mul_(factor if isinstance(factor, float) else factor.view(()))
            for each in terms
        ]
    if all(each.dtype is torch.bool for each in terms) and ours != Average:
        ours = _BOOL_OPS.get(ours, ours)
    else:
        check_types(terms, ours)
    return terms, (ours, 1.0, 1.0, 0)


def allreduce_one(order: Order, is_blocking: bool, tensors: Tensors, op: Any) -> Any:
    tensor, kind = only(tensors), int(op.op)
    if is_ready(tensor) and kind != _PREMUL_SUM:
        call = UNNAMED, "allreduce", (_OPS[kind], 1.0, 1.0, 0)
        return submit_ready(order.comm, call, tensor, tensor, is_blocking)
    if not tensor.is_sparse:
        return allreduce(order, is_blocking, tensors, op)
    if kind == _PREMUL_SUM:
        raise ValueError("PREMUL_SUM takes no sparse tensor")

    def finish(total: Tensor) -> None:
        overwrite(tensor, total.coalesce())

    gathering = start_sparse_allreduce(order.comm, tensor.coalesce(), None, _OPS[kind], finish)
    return gathering.wait() if is_blocking else gathering


def allreduce(order: Order, is_blocking: bool, tensors: Tensors, op: Any) -> Any:
    terms, options = _terms(tensors, op)
    terms, call = separate(terms), (UNNAMED, "allreduce", options)
    return submit(order.comm, call, terms, [], is_blocking, _writing_back(tensors, terms))


def reduce(order: Order, is_blocking: bool, tensors: Tensors, op: Any, root: int) -> Any:
    terms, options = _terms([only(tensors)], op)
    finish = _writing_back(tensors if order.rank == root else [], terms)
    call = UNNAMED, "reduce", (options, order.position(root))
    return submit(order.comm, call, terms, [], is_blocking, finish)


def reduce_scatter_single(
    order: Order, is_blocking: bool, outputs: Tensors, inputs: Tensors, op: Any
) -> Any:
    """Each input has one output's worth of elements for each rank."""
    _check_parts("input", inputs, "output", outputs, order.size)
    terms, options = _terms(inputs, op)
    rows = [whole.view(order.size, *part.shape) for whole, part in zip(terms, outputs)]
    if order.is_shuffled:
        rows = [_concatenate(order.in_set_order(it.unbind())).view(it.shape) for it in rows]
    targets = [_apart_from(rows, each) for each in prepare(outputs)]
    call = UNNAMED, "reducescatter", options
    return submit(order.comm, call, rows, targets, is_blocking, _writing_back(outputs, targets))


def reduce_scatter(
    order: Order, is_blocking: bool, outputs: Tensors, inputs: Tensors, op: Any
) -> Any:
    output = only(outputs)
    _check_list("input", inputs, order.size, order.rank, output)
    if len({each.shape for each in inputs}) == 1:
        return reduce_scatter_single(
            order, is_blocking, outputs, [_concatenate(prepare(inputs))], op
        )
    # The engine's shares are even. So uneven ones are reduced in full, and each rank keeps its own.
    terms, options = _terms(prepare(inputs, must_copy=True), op)
    call, own = (UNNAMED, "allreduce", options), terms[order.rank]
    return submit(order.comm, call, terms, [], is_blocking, lambda _: _fill(output, own))


def broadcast(order: Order, is_blocking: bool, tensors: Tensors, root: int) -> Any:
    targets, call = prepare([only(tensors)]), (UNNAMED, "broadcast", order.position(root))
    finish = _writing_back([] if order.rank == root else tensors, targets)
    return submit(order.comm, call, targets, [], is_blocking, finish)


def gather_single(
    order: Order, is_blocking: bool, outputs: Tensors, inputs: Tensors, root: int | None
) -> Any:
    """Gathers each input into its output, on the root or, if that is None, on all ranks."""
    if root in (None, order.rank):
        _check_parts("output", outputs, "input", inputs, order.size)
        targets = prepare(outputs)
    else:
        outputs, targets = [], []
    # FSDP's input is a view of its output.
    rows = [_apart_from(targets, each)[None] for each in prepare(inputs)]

    def finish(_: Pairs) -> None:
        for output, target, own in zip(outputs, targets, rows):
            if order.is_shuffled:
                parts = target.view(order.size, own.numel()).unbind()
                _fill(output, _concatenate(order.in_group_order(parts)))
            else:
                write_back(output, target)

    return submit(order.comm, _gather_call(order, root), rows, targets, is_blocking, finish)


def gather(
    order: Order, is_blocking: bool, lists: Sequence[Tensors], inputs: Tensors, root: int | None
) -> Any:
    """Gathers each input into its list, on the root or, if that is None, on all ranks."""
    rows = prepare(inputs)
    if root in (None, order.rank):
        if len(lists) != len(inputs):
            raise ValueError(f"there are {len(inputs)} inputs but {len(lists)} lists of outputs")
        for outputs, own in zip(lists, inputs):
            _check_list("output", outputs, order.size, order.rank, own)
        lists = list(map(order.in_set_order, lists))
    else:
        lists = []
    sent, expected = [each.shape for each in rows], [it.shape for each in lists for it in each]
    # With even shapes the engine compares the inputs, which costs less than comparing what every
    # rank expects of every other. Only a gather's root knows whether they are even.
    is_even = root is None and all(len({each.shape for each in it}) == 1 for it in lists)
    parts = None if is_even and expected[:: order.size] == sent else (sent, expected)
    rows = [each[None] if is_even else each.view(-1) for each in rows]

    def finish(pairs: Pairs) -> None:
        for outputs, (gathered, counts) in zip(lists, pairs):
            _fill_each(outputs, gathered.split(counts))

    return submit(order.comm, _gather_call(order, root), rows, [], is_blocking, finish, parts)


def _gather_call(order: Order, root: int | None) -> tuple[str, str, int | None]:
    if root is None:
        return UNNAMED, "allgather", None
    return UNNAMED, "gather", order.position(root)


def scatter(order: Order, is_blocking: bool, outputs: Tensors, inputs: Tensors, root: int) -> Any:
    targets = prepare([only(outputs)])
    call, finish = (UNNAMED, "scatter", order.position(root)), _writing_back(outputs, targets)
    if order.rank != root:
        return submit(order.comm, call, targets, [], is_blocking, finish)
    _check_list("input", inputs, order.size, root, outputs[0])
    if any(each.shape != inputs[0].shape for each in inputs):
        raise ValueError(
            f"the shapes of the input list differ: {[list(it.shape) for it in inputs]}"
        )
    whole = _concatenate(order.in_set_order(prepare(inputs)))
    return submit(order.comm, call, [whole], targets, is_blocking, finish)


def all_to_all_single(
    order: Order,
    is_blocking: bool,
    output: Tensor,
    input: Tensor,
    output_splits: list[int],
    input_splits: list[int],
) -> Any:
    sent, expected = _splits(input, input_splits, order), _splits(output, output_splits, order)
    [own] = prepare([input])
    if order.is_shuffled:
        return all_to_all(order, is_blocking, output.detach().split(expected), own.split(sent))
    target = _apart_from([own], prepare([output])[0])
    parts = _flat_shapes(own, sent), _flat_shapes(target, expected)
    finish = _writing_back([output], [target])
    return submit(
        order.comm, (UNNAMED, "alltoall", sent), [own], [target], is_blocking, finish, parts
    )


def _splits(tensor: Tensor, splits: list[int], order: Order) -> list[int]:
    """The tensor's rows for each rank."""
    rows, size = len(tensor), order.size
    splits = splits or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(f"the splits {splits} do not divide {rows} rows among {size} ranks")
    return splits


def _flat_shapes(tensor: Tensor, splits: list[int]) -> list[list[int]]:
    row = math.prod(tensor.shape[1:])
    return [[count * row] for count in splits]


def all_to_all(order: Order, is_blocking: bool, outputs: Tensors, inputs: Tensors) -> Any:
    _check_list("input", inputs, order.size, order.rank, None)
    _check_list("output", outputs, order.size, order.rank, inputs[order.rank])
    outputs, inputs = order.in_set_order(outputs), order.in_set_order(prepare(inputs))

    def finish(pairs: Pairs) -> None:
        [(received, counts)] = pairs
        _fill_each(outputs, received.split(counts))

    whole = _concatenate(inputs)
    call = UNNAMED, "alltoall", [each.numel() for each in inputs]
    parts = [each.shape for each in inputs], [each.shape for each in outputs]
    return submit(order.comm, call, [whole], [], is_blocking, finish, parts)


def barrier(order: Order, is_blocking: bool) -> Any:
    handle = order.comm.unnamed_barrier(is_blocking)
    return handle.wait() if is_blocking else Operation(handle, None)


def transfer(
    order: Order, is_blocking: bool, tensor: Tensor, kind: str, envelope: tuple[int | None, int]
) -> Any:
    """A "send" or a "receive". `envelope` has the peer within the process set, and the tag."""
    if envelope[1] < 0:
        raise ValueError(f"a tag cannot be negative, as {envelope[1]} is")
    own = prepare([tensor])
    finish = _writing_back([tensor] if kind == "receive" else [], own)
    return submit(order.comm, (UNNAMED, kind, envelope), own, [], is_blocking, finish)


def _writing_back(tensors: Tensors, targets: Tensors) -> Any:
    return lambda _: list(map(write_back, tensors, targets))


def _apart_from(others: Tensors, tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it has memory in common with the others. All are contiguous."""

    def span(each: Tensor) -> tuple[int, int]:
        return each.data_ptr(), each.data_ptr() + each.numel() * each.element_size()

    start, end = span(tensor)
    overlaps = any(start < their_end and theirs < end for theirs, their_end in map(span, others))
    return copy(tensor) if overlaps else tensor


def _concatenate(tensors: Tensors) -> Tensor:
    """All elements of contiguous tensors. With an `out`, autocast does not change their type."""
    whole = tensors[0].new_empty(sum(each.numel() for each in tensors))
    return torch.cat([each.view(-1) for each in tensors], out=whole)


def _fill(output: Tensor, values: Tensor) -> None:
    overwrite(output, values.view(output.shape))


def _fill_each(outputs: Tensors, parts: Tensors) -> None:
    for output, part in zip(outputs, parts):
        _fill(output, part)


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
