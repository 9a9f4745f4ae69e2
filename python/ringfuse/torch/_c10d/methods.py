"""The methods that PyTorch calls on a backend and on a process group alike.

PyTorch's C++ code gives them lists of tensors and an object with options. A program that calls them
itself may also give one tensor, and a reduction or a root in place of the options.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime.compiler import Function, outside_graphs
from .._runtime.tensors import Tensors
from . import operations
from .group import Group
from .work import Work

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


def _op(options: Any) -> Any:
    if isinstance(options, dist.ReduceOp.RedOpType):
        return dist.ReduceOp(options)
    return _SUM if options is None else getattr(options, "reduceOp", options)


def _root(options: Any) -> int:
    return getattr(options, "rootRank", options or 0)


def _list(tensors: Tensor | Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _lists(tensors: Any) -> list[list[Tensor]]:
    return [list(tensors)] if tensors and isinstance(tensors[0], Tensor) else list(tensors)


def _call(title: str) -> Callable[[Function], Function]:
    """Decorates a method that starts a call, which the profiler shows under `title`."""

    def decorate(method: Function) -> Function:
        @outside_graphs
        @functools.wraps(method)
        def profiled(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if not torch._C._autograd._profiler_enabled():
                return method(self, title, *arguments, **keywords)
            with torch.profiler.record_function(f"ringfuse:{title}") as span:
                work = method(self, title, *arguments, **keywords)
                for call in work.calls:
                    call.end_promptly()
                if work.calls:
                    span._call_end_callbacks_on_future(work.get_future_result())
            return work

        return cast(Function, profiled)

    return decorate


class Methods:
    _group: Group

    @_call("all_reduce")
    def allreduce(self, title: str, tensors: Any, opts: Any = None) -> Work:
        tensors = _list(tensors)
        call = operations.allreduce_one, tensors, _op(opts)
        return self._group.collective(title, opts, (), tensors, *call)

    allreduce_sparse = allreduce

    @_call("all_reduce")
    def allreduce_coalesced(self, title: str, tensors: Tensors, opts: Any = None) -> Work:
        tensors = _list(tensors)
        call = operations.allreduce, tensors, _op(opts)
        return self._group.collective(title, opts, (), tensors, *call)

    @_call("reduce")
    def reduce(self, title: str, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors = _list(tensors)
        call = operations.reduce, tensors, _op(op if isinstance(opts, int) else opts), _root(opts)
        return self._group.collective(title, opts, (), tensors, *call)

    @_call("reduce_scatter")
    def reduce_scatter(self, title: str, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = _list(outputs), next(iter(_lists(inputs)), [])
        call = operations.reduce_scatter, outputs, inputs, _op(opts)
        return self._group.collective(title, opts, inputs, outputs, *call)

    @_call("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, title: str, outputs: Any, inputs: Any, opts: Any = None
    ) -> Work:
        outputs, inputs = _list(outputs), _list(inputs)
        call = operations.reduce_scatter_single, outputs, inputs, _op(opts)
        return self._group.collective(title, opts, inputs, outputs, *call)

    reduce_scatter_single = reduce_scatter_single_coalesced

    @_call("broadcast")
    def broadcast(self, title: str, tensors: Any, opts: Any = None) -> Work:
        tensors, root = _list(tensors), _root(opts)
        return self._group.collective(title, opts, (), tensors, operations.broadcast, tensors, root)

    @_call("all_gather")
    def allgather(self, title: str, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._gather(title, _lists(outputs), _list(inputs), None, opts)

    @_call("all_gather")
    def allgather_coalesced(
        self, title: str, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each rank, and not a list for each input."""
        return self._gather(title, list(zip(*outputs)), _list(inputs), None, opts)

    @_call("gather")
    def gather(self, title: str, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._gather(title, _lists(outputs), _list(inputs), _root(opts), opts)

    def _gather(
        self, title: str, lists: Sequence[Tensors], inputs: Tensors, root: int | None, opts: Any
    ) -> Work:
        results = [tensor for each in lists for tensor in each]
        call = operations.gather, lists, inputs, root
        return self._group.collective(title, opts, inputs, results, *call)

    @_call("all_gather")
    def all_gather_single_coalesced(
        self, title: str, outputs: Any, inputs: Any, opts: Any = None
    ) -> Work:
        outputs, inputs = _list(outputs), _list(inputs)
        call = operations.gather_single, outputs, inputs, None
        return self._group.collective(title, opts, inputs, outputs, *call)

    all_gather_single = all_gather_single_coalesced

    @_call("gather")
    def gather_single(self, title: str, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        call = operations.gather_single, [output], [input], _root(opts)
        return self._group.collective(title, opts, [input], [output], *call)

    @_call("scatter")
    def scatter(self, title: str, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = _list(outputs), next(iter(_lists(inputs)), [])
        call = operations.scatter, outputs, inputs, _root(opts)
        return self._group.collective(title, opts, inputs, outputs, *call)

    @_call("all_to_all")
    def all_to_all_single(
        self,
        title: str,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call = operations.all_to_all_single, output, input, list(output_splits), list(input_splits)
        return self._group.collective(title, opts, [input], [output], *call)

    @_call("all_to_all")
    def alltoall(self, title: str, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        outputs, inputs = _list(outputs), _list(inputs)
        call = operations.all_to_all, outputs, inputs
        return self._group.collective(title, opts, inputs, outputs, *call)

    @_call("barrier")
    def barrier(self, title: str, opts: Any = None) -> Work:
        return self._group.barrier(opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """As with Gloo, the timeout is for rank 0's wait. The error names all missing ranks."""
        timeout = getattr(opts, "timeout", opts) if self._group.rank == 0 else timedelta()
        self.barrier(SimpleNamespace(timeout=timeout)).wait()  # type: ignore[arg-type]

    @_call("send")
    def send(self, title: str, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._group.transfer("send", operations.only(tensors), dstRank, tag)

    @_call("recv")
    def recv(self, title: str, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._group.transfer("receive", operations.only(tensors), srcRank, tag)

    @_call("recv")
    def recv_anysource(self, title: str, tensors: Tensors, tag: int) -> Work:
        return self._group.transfer("receive", operations.only(tensors), None, tag)

    def start_coalescing(self, _device: object = None) -> None:
        self._group.start_coalescing()

    def end_coalescing(self, _device: object = None) -> Work:
        return self._group.end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    @outside_graphs
    def shutdown(self) -> None:
        self._group.shutdown()

    @outside_graphs
    def abort(self) -> None:
        self._group.abort()

    def getBackendName(self) -> str:
        return "ringfuse"

    def _get_sequence_number_for_group(self) -> int:
        return self._group.sequence_number
