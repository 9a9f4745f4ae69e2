"""The methods that PyTorch calls on a backend and on a process group alike.

Each operation is a function that takes PyTorch's arguments and starts one call. PyTorch's C++ code
gives it lists of tensors and an object with options. A program that calls a method itself may also
give one tensor, and a reduction or a root in place of the options. The engine compares the ranks'
shapes and types, so the checks here are only those of PyTorch's conventions.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError
from ..._native import (
    CallOptions,
    Communicator,
    Group,
    Handle,
    Parts,
    ReduceOp,
    ReduceOptions,
    Round,
    set_round_owed,
    stream_for,
)
from ..._startup import error_in_flight
from .._guard import guard, is_tracing, outside_graphs
from .._sparse import start_sparse_allreduce
from .._streams import Stream
from .._tensors import Operand, Shape, Tensors, lend, lend_group, stage
from .errors import ArgumentError, translated
from .work import ENDED, Work

T = TypeVar("T")

_HAS_DISPATCHER = hasattr(dist, "BackendBase")
_NO_TIME = timedelta()
_OPS = {
    int(dist.ReduceOp.SUM): ReduceOp.Sum,
    int(dist.ReduceOp.PREMUL_SUM): ReduceOp.Sum,
    int(dist.ReduceOp.AVG): ReduceOp.Average,
    int(dist.ReduceOp.MIN): ReduceOp.Min,
    int(dist.ReduceOp.MAX): ReduceOp.Max,
    int(dist.ReduceOp.PRODUCT): ReduceOp.Product,
    int(dist.ReduceOp.BAND): ReduceOp.BitAnd,
    int(dist.ReduceOp.BOR): ReduceOp.BitOr,
    int(dist.ReduceOp.BXOR): ReduceOp.BitXor,
}
_PREMUL_SUM = int(dist.ReduceOp.PREMUL_SUM)
# A bool travels as a byte, which must stay 0 or 1.
_BOOL_OPS = {ReduceOp.Sum: ReduceOp.Max, ReduceOp.Product: ReduceOp.Min}


def _allreduce(comm: Communicator, call: CallOptions, tensors: Any, opts: Any = None) -> Handle:
    tensor = _only(tensors)
    op, factor = _reduction([tensor], opts)
    if tensor.is_sparse and factor is None:
        return start_sparse_allreduce(comm, call, tensor, op, in_place=True)
    return comm.allreduce(call, [_term(tensor, call, factor)], ReduceOptions(op))


def _allreduce_group(
    comm: Communicator, call: CallOptions, tensors: Any, opts: Any = None
) -> Handle:
    op, factor = _reduction(tensors, opts)
    if factor is None:
        terms = lend_group(tensors, call.stream)
    else:
        terms = [_term(tensor, call, factor) for tensor in tensors]
    return comm.allreduce(call, terms, ReduceOptions(op))


def _reduce(
    comm: Communicator, call: CallOptions, tensors: Any, opts: Any = None, op: Any = None
) -> Handle:
    tensor = _only(tensors)
    op, factor = _reduction([tensor], op if isinstance(opts, int) else opts)
    return comm.reduce(call, [_term(tensor, call, factor)], ReduceOptions(op), _root(opts))


def _reduce_scatter(
    comm: Communicator, call: CallOptions, outputs: Any, inputs: Any, opts: Any = None
) -> Handle:
    output, parts, stream = _only(outputs), _flatten(inputs), call.stream
    _check_list("input", parts, comm, output)
    op, factor = _reduction(parts, opts)
    if len({part.shape for part in parts}) == 1:
        whole = stage(_in_set_order(comm, parts), stream, (comm.size, *output.shape), factor=factor)
        return comm.reducescatter(call, [whole], ReduceOptions(op), [lend(output, stream)])
    # The engine's shares are even. So uneven ones are reduced in full, and each rank keeps its own.
    terms = [
        stage([part], stream, part.shape, factor=factor, into=[output] if rank == comm.rank else [])
        for rank, part in enumerate(parts)
    ]
    return comm.allreduce(call, terms, ReduceOptions(op))


def _reduce_scatter_single(
    comm: Communicator, call: CallOptions, outputs: Any, inputs: Any, opts: Any = None
) -> Handle:
    outputs, inputs = _flatten(outputs), _flatten(inputs)
    _check_wholes("input", inputs, "output", outputs, comm.size)
    op, factor = _reduction(inputs, opts)
    wholes, parts = _lend_wholes(comm, call, inputs, outputs, factor)
    return comm.reducescatter(call, wholes, ReduceOptions(op), parts)


def _broadcast(comm: Communicator, call: CallOptions, tensors: Any, opts: Any = None) -> Handle:
    return comm.broadcast(call, [lend(_only(tensors), call.stream)], _root(opts))


def _all_gather(
    comm: Communicator, call: CallOptions, outputs: Any, inputs: Any, opts: Any = None
) -> Handle:
    inputs, lists, stream = _flatten(inputs), _lists(outputs), call.stream
    wholes, parts = _stage_lists(comm, call, lists, inputs)
    is_even = all(len({output.shape for output in each}) == 1 for each in lists)
    rows = [lend(it, stream, (1, *it.shape) if is_even else (it.numel(),)) for it in inputs]
    # With even shapes the engine compares the inputs, which costs less than comparing what every
    # rank expects of every other.
    is_like_input = is_even and all(each[0].shape == it.shape for each, it in zip(lists, inputs))
    return comm.allgather(call, rows, wholes, None if is_like_input else parts)


def _all_gather_coalesced(
    comm: Communicator,
    call: CallOptions,
    outputs: Sequence[Tensors],
    inputs: Tensors,
    opts: Any = None,
) -> Handle:
    """Here `outputs` has a list for each rank, and not a list for each input."""
    return _all_gather(comm, call, list(zip(*outputs)), inputs)


def _gather(
    comm: Communicator, call: CallOptions, outputs: Any, inputs: Any, opts: Any = None
) -> Handle:
    own, root = _only(inputs), _root(opts)
    wholes, parts = None, Parts([own.shape], [])
    if root == comm.rank:
        wholes, parts = _stage_lists(comm, call, _lists(outputs), [own])
    rows = [lend(own, call.stream, (own.numel(),))]
    return comm.gather(call, rows, root, wholes, parts)


def _all_gather_single(
    comm: Communicator, call: CallOptions, outputs: Any, inputs: Any, opts: Any = None
) -> Handle:
    outputs, inputs = _flatten(outputs), _flatten(inputs)
    _check_wholes("output", outputs, "input", inputs, comm.size)
    if len(inputs) == 1 and not comm.shuffled_ranks and _is_own_row(inputs[0], outputs[0], comm):
        shape, stream = inputs[0].shape, call.stream
        whole = lend(outputs[0], stream, (comm.size, *shape))
        return comm.allgather(call, [lend(inputs[0], stream, (1, *shape))], [whole])
    wholes, parts = _lend_wholes(comm, call, outputs, inputs)
    return comm.allgather(call, parts, wholes)


def _is_own_row(part: Tensor, whole: Tensor, comm: Communicator) -> bool:
    """Whether a gather would leave the part where it is, as it does with FSDP's."""
    are_plain = type(part) is type(whole) is Tensor and not (part.is_sparse or whole.is_sparse)
    return are_plain and part.data_ptr() == whole.data_ptr() + comm.rank * part.nbytes


def _gather_single(
    comm: Communicator, call: CallOptions, output: Tensor, input: Tensor, opts: Any = None
) -> Handle:
    root = _root(opts)
    if root != comm.rank:
        part = lend(input, call.stream, (1, *input.shape))
        return comm.gather(call, [part], root)
    _check_wholes("output", [output], "input", [input], comm.size)
    wholes, parts = _lend_wholes(comm, call, [output], [input])
    return comm.gather(call, parts, root, wholes)


def _scatter(
    comm: Communicator, call: CallOptions, outputs: Any, inputs: Any, opts: Any = None
) -> Handle:
    output, parts, root, wholes = _only(outputs), _flatten(inputs), _root(opts), None
    if root == comm.rank:
        _check_list("input", parts, comm, output)
        if any(part.shape != parts[0].shape for part in parts):
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"the shapes of the input list differ: {shapes}")
        wholes = [_stage_list(comm, call, parts)]
    return comm.scatter(call, [lend(output, call.stream)], root, wholes)


def _all_to_all(
    comm: Communicator, call: CallOptions, outputs: Tensors, inputs: Tensors, opts: Any = None
) -> Handle:
    _check_list("input", inputs, comm, None)
    _check_list("output", outputs, comm, inputs[comm.rank])
    sent, expected = (_in_set_order(comm, [it.shape for it in each]) for each in (inputs, outputs))
    whole, result = _stage_list(comm, call, inputs), _stage_list(comm, call, outputs, False)
    splits = [shape.numel() for shape in sent]
    return comm.alltoall(call, [whole], splits, [result], Parts(sent, expected))


def _all_to_all_single(
    comm: Communicator,
    call: CallOptions,
    output: Tensor,
    input: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    opts: Any = None,
) -> Handle:
    sent, expected = _splits(input, input_splits, comm), _splits(output, output_splits, comm)
    if comm.shuffled_ranks:
        return _all_to_all(comm, call, output.detach().split(expected), input.detach().split(sent))
    whole, result = lend_group([input, output], call.stream)
    parts = Parts(_flat_shapes(input, sent), _flat_shapes(output, expected))
    return comm.alltoall(call, [whole], sent, [result], parts)


def _barrier(comm: Communicator, call: CallOptions, opts: Any = None) -> Handle:
    return comm.barrier(call)


def _flatten(tensors: Any) -> list[Tensor]:
    """The tensors of an argument, which may be one, a list, a list of lists, or something else."""
    if not isinstance(tensors, (list, tuple)):
        return [tensors] if isinstance(tensors, Tensor) else []
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return [tensors[0]]
    found = []
    for each in tensors:
        found += [each] if isinstance(each, Tensor) else _flatten(each)
    return found


def _lists(tensors: Any) -> list[Tensors]:
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else list(tensors)


def _only(tensors: Any) -> Tensor:
    if not isinstance(tensors, (list, tuple)):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"ringfuse takes one tensor from each process, not {len(tensors)}")
    return tensors[0]


def _root(opts: Any) -> int:
    return getattr(opts, "rootRank", opts or 0)


def _reduction(terms: Tensors, opts: Any) -> tuple[ReduceOp, Any]:
    """The op, and this rank's factor for PREMUL_SUM. The engine's scales are the same on all."""
    given = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    # The hash of an op is its number, and is far quicker to get.
    number = hash(given)
    op = _OPS[number]
    if number == _PREMUL_SUM:
        if not all(each.is_floating_point() or each.is_complex() for each in terms):
            raise ValueError(f"PREMUL_SUM needs floats, but the tensor is {terms[0].dtype}")
        factor = given.__getstate__()[1]
        return op, factor if isinstance(factor, float) else factor.view(())
    if terms and terms[0].dtype is torch.bool and all(it.dtype is torch.bool for it in terms):
        return _BOOL_OPS.get(op, op), None
    return op, None


def _term(tensor: Tensor, call: CallOptions, factor: Any) -> Operand:
    if factor is None:
        return lend(tensor, call.stream)
    return stage([tensor], call.stream, tensor.shape, factor=factor)


def _lend_wholes(
    comm: Communicator, call: CallOptions, wholes: Tensors, parts: Tensors, factor: Any = None
) -> tuple[list[Operand], list[Operand]]:
    """Each whole has a row like its part for each rank. A part may lie within it, as FSDP's do."""
    whole_shapes = [(comm.size, *part.shape) for part in parts]
    part_shapes = [(1, *part.shape) for part in parts]
    operands = lend_group([*wholes, *parts], call.stream, whole_shapes + part_shapes)
    if comm.shuffled_ranks or factor is not None:
        for index, whole in enumerate(wholes):
            rows = _in_set_order(comm, _rows(whole, comm.size)) if comm.shuffled_ranks else [whole]
            operands[index] = stage(rows, call.stream, whole_shapes[index], factor=factor)
    return operands[: len(wholes)], operands[len(wholes) :]


def _in_set_order(comm: Communicator, for_each_rank: Sequence[T]) -> Sequence[T]:
    ranks = comm.shuffled_ranks
    return for_each_rank if ranks is None else [for_each_rank[rank] for rank in ranks]


def _rows(whole: Tensor, count: int) -> Tensors:
    whole = whole.detach().view(-1) if whole.is_contiguous() else whole.detach()
    return whole.unflatten(0, (count, -1)).unbind()


def _stage_list(
    comm: Communicator, call: CallOptions, tensors: Tensors, is_read: bool = True
) -> Operand:
    length = sum(tensor.numel() for tensor in tensors)
    return stage(_in_set_order(comm, tensors), call.stream, (length,), is_read)


def _stage_lists(
    comm: Communicator, call: CallOptions, lists: Sequence[Tensors], inputs: Tensors
) -> tuple[list[Operand], Parts]:
    """The outputs of a gather, which has one list for each input."""
    if len(lists) != len(inputs):
        raise ValueError(f"there are {len(inputs)} inputs but {len(lists)} lists of outputs")
    for outputs, own in zip(lists, inputs):
        _check_list("output", outputs, comm, own)
    expected = [output.shape for outputs in lists for output in _in_set_order(comm, outputs)]
    wholes = [_stage_list(comm, call, outputs, is_read=False) for outputs in lists]
    return wholes, Parts([own.shape for own in inputs], expected)


def _splits(tensor: Tensor, given: Sequence[int], comm: Communicator) -> list[int]:
    """The tensor's rows for each rank."""
    rows, size = len(tensor), comm.size
    splits = list(given) or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(f"the splits {splits} do not divide {rows} rows among {size} ranks")
    return splits


def _flat_shapes(tensor: Tensor, splits: list[int]) -> list[Shape]:
    row = math.prod(tensor.shape[1:])
    return [[count * row] for count in splits]


def _check_wholes(whole: str, wholes: Tensors, part: str, parts: Tensors, size: int) -> None:
    if len(wholes) != len(parts):
        raise ValueError(f"there are {len(wholes)} {whole}s but {len(parts)} {part}s")
    for large, small in zip(wholes, parts):
        if large.dtype != small.dtype or large.numel() != size * small.numel():
            raise RuntimeError(
                f"the {part} has {small.numel()} elements of {small.dtype}, so the {whole} needs "
                f"{size} times as many, but it has {large.numel()} of {large.dtype}"
            )


def _check_list(role: str, tensors: Tensors, comm: Communicator, own: Tensor | None) -> None:
    """Checks a list with one tensor for each rank. This rank's must have the elements of `own`."""
    if len(tensors) != comm.size:
        raise RuntimeError(f"the {role} list has {len(tensors)} tensors for {comm.size} ranks")
    listed = tensors[comm.rank]
    own = listed if own is None else own
    if any(each.dtype != own.dtype for each in tensors) or listed.numel() != own.numel():
        raise RuntimeError(
            f"this rank's tensor is {own.dtype}{list(own.shape)}, but the {role} list has "
            f"{listed.dtype}{list(listed.shape)} for it"
        )


def _send(
    comm: Communicator, call: CallOptions, tensors: Tensors, dstRank: int, tag: int
) -> Handle:
    return comm.send(call, [lend(_only(tensors), call.stream)], dstRank, _checked_tag(tag))


def _recv(
    comm: Communicator, call: CallOptions, tensors: Tensors, srcRank: int | None, tag: int
) -> Handle:
    return comm.receive(call, [lend(_only(tensors), call.stream)], srcRank, _checked_tag(tag))


def _recv_anysource(comm: Communicator, call: CallOptions, tensors: Tensors, tag: int) -> Handle:
    return _recv(comm, call, tensors, None, tag)


def _checked_tag(tag: int) -> int:
    if tag < 0:
        raise ValueError(f"a tag cannot be negative, as {tag} is")
    return tag


def _method(title: str, operator: str, operation: Callable[..., Handle]) -> Callable[..., Work]:
    """Makes the guarded method for an operation, whose first parameter has the call's result.

    `operator` is the name that PyTorch's dispatcher has for the method.
    """
    parameters = list(inspect.signature(operation).parameters)[2:]
    is_transfer = "tag" in parameters
    index_of_opts = len(parameters) if is_transfer else parameters.index("opts")

    def locate(arguments: Sequence[Any], keywords: Any) -> tuple[list[Tensor], Stream | None]:
        results = _flatten(arguments[0] if arguments else keywords.get(parameters[0]))
        return results, stream_for(results or _flatten([*arguments, *keywords.values()]))

    def start(self: Methods, *arguments: Any, **keywords: Any) -> dist.Work:
        results, stream = locate(arguments, keywords)
        if not _HAS_DISPATCHER and _is_on_meta_device(results):
            return Work([], results, self._group)
        opts = arguments[index_of_opts] if index_of_opts < len(arguments) else keywords.get("opts")
        is_blocking = not getattr(opts, "asyncOp", True) and self._coalesced is None
        call = CallOptions(None, is_blocking, stream, None, title)
        try:
            if is_transfer:
                comm = self._group.communicator(stream is not None)
            else:
                is_in_backward = torch._C._current_graph_task_id() != -1
                comm = self._group.begin_collective(stream is not None, is_in_backward)
            handle = operation(comm, call, *arguments, **keywords)
            if (timeout := getattr(opts, "timeout", _NO_TIME)) > _NO_TIME:
                handle.set_timeout(timeout.total_seconds())
            if is_blocking:
                self._group.wait([handle])
        except HorovodInternalError as error:
            raise translated(error) from None
        if self._coalesced is not None:
            self._coalesced.append(handle)
        return ENDED if is_blocking else Work([handle], results, self._group)

    def refuse(error: BaseException, all_arguments: Sequence[Any], keywords: Any) -> None:
        self, *arguments = all_arguments
        given = {**dict(zip(parameters, arguments)), **keywords}
        # A group that is closed has no rounds, nor has a transfer whose peer or tag is the fault.
        with contextlib.suppress(HorovodInternalError, KeyError, OverflowError, TypeError):
            owed = Round.named(None)
            if operation is _send:
                owed = Round.send(given["dstRank"], given["tag"])
            elif is_transfer:
                owed = Round.receive(given.get("srcRank"), given["tag"])
            _, stream = locate(arguments, keywords)
            self._group.communicator(stream is not None).refuse(owed, error)

    def profile(call: Callable[[], dist.Work]) -> dist.Work:
        span_of = torch.profiler.record_function
        outer = contextlib.nullcontext() if _HAS_DISPATCHER else span_of(f"c10d::{operator}")
        with outer, span_of(f"ringfuse:{title}") as span:
            work = call()
            span._call_end_callbacks_on_future(work.get_future_result(is_urgent=True))
        return work

    return guard(start, refuse, profile)


def _is_on_meta_device(tensors: Tensors) -> bool:
    """Before 2.16 a call does not pass PyTorch's dispatcher, so this does what that would.

    A call that is traced, or has no memory, is this rank's own affair and owes no round.
    """
    if not (is_tracing() or (tensors and tensors[0].is_meta)):
        return False
    set_round_owed(False)
    if is_tracing():
        raise RuntimeError(
            f"a call of torch.distributed on ringfuse can be traced from PyTorch 2.16 on, and "
            f"this is {torch.__version__}. Use torch.compile or the functional collectives"
        )
    return True


class Methods:
    _group: Group
    # While PyTorch coalesces calls, their handles. The engine fuses calls by itself.
    _coalesced: list[Handle] | None = None

    allreduce = allreduce_sparse = _method("all_reduce", "allreduce_", _allreduce)
    allreduce_coalesced = _method("all_reduce", "allreduce_coalesced_", _allreduce_group)
    reduce = _method("reduce", "reduce_", _reduce)
    reduce_scatter = _method("reduce_scatter", "reduce_scatter_", _reduce_scatter)
    reduce_scatter_single = reduce_scatter_single_coalesced = _method(
        "reduce_scatter", "_reduce_scatter_base_", _reduce_scatter_single
    )
    broadcast = _method("broadcast", "broadcast_", _broadcast)
    allgather = _method("all_gather", "allgather_", _all_gather)
    allgather_coalesced = _method("all_gather", "allgather_coalesced_", _all_gather_coalesced)
    all_gather_single = all_gather_single_coalesced = _method(
        "all_gather", "_allgather_base_", _all_gather_single
    )
    gather = _method("gather", "gather_", _gather)
    gather_single = _method("gather", "gather_into_tensor_", _gather_single)
    scatter = _method("scatter", "scatter_", _scatter)
    alltoall = _method("all_to_all", "alltoall_", _all_to_all)
    all_to_all_single = _method("all_to_all", "alltoall_base_", _all_to_all_single)
    barrier = _method("barrier", "barrier", _barrier)
    send = _method("send", "send", _send)
    recv = _method("recv", "recv_", _recv)
    recv_anysource = _method("recv", "recv_any_source_", _recv_anysource)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """As with Gloo, the timeout is for rank 0's wait. The error names all missing ranks."""
        timeout = getattr(opts, "timeout", opts) if self._group.host.rank == 0 else _NO_TIME
        self.barrier(SimpleNamespace(timeout=timeout)).wait()

    def start_coalescing(self, _device: object = None) -> None:
        self._coalesced = []

    def end_coalescing(self, _device: object = None) -> Work:
        handles, self._coalesced = self._coalesced or [], None
        return Work(handles, [], self._group)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout.total_seconds())

    @outside_graphs
    def shutdown(self) -> None:
        try:
            self._group.shutdown(error_in_flight())
        except HorovodInternalError as error:
            raise translated(error) from None

    @outside_graphs
    def abort(self) -> None:
        self._group.abort()

    def getBackendName(self) -> str:
        return "ringfuse"

    def _get_sequence_number_for_group(self) -> int:
        return self._group.collectives
