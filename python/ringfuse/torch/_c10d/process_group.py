"""The process group that `torch.distributed.init_process_group("ringfuse")` makes.

PyTorch's Python functions call its methods by name, and its C++ code calls some of them through
pybind11. Several methods have two names, because PyTorch has renamed them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError
from ..._native import Communicator, Job, confirm, set_round_owed
from .._runtime.guard import UNNAMED, describe_error
from .._runtime.operations import Operation
from .._runtime.process_sets import ProcessSet
from .._runtime.rendezvous import through_store
from .._runtime.startup import start_job
from .._runtime.tensors import Tensors
from .._runtime.variables import is_set
from . import operations
from .work import Completer, Work, translated

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)
# The jobs that groups have started and not yet closed.
_jobs: list[Job] = []


def create(options: Any) -> ProcessGroup:
    """Makes a group, which only its members do. It is a part of the world's job if possible.

    A job has one timeout, and the ranks of its parts are in rising order. Any other group, such as
    one within a default group of another backend, is a job of its own.
    """
    members, world = list(options.global_ranks_in_group), dist.group.WORLD
    try:
        is_part = isinstance(world, ProcessGroup) and options.timeout == world._timeout
        if is_part and members and members == sorted(members):
            return ProcessGroup(world._communicator().process_set(members), None, options)
        # Old releases of PyTorch do not tell a group that it has been destroyed.
        while _jobs and not members:
            _jobs.pop(0).close()
        job, settings = Job(), dict[str, object]()
        if not is_set("RINGFUSE_STALL_TIMEOUT"):
            settings["stall_timeout"] = options.timeout.total_seconds()
        place = options.store, options.group_rank, options.group_size, not members
        with contextlib.contextmanager(through_store)(*place) as found:
            comm = start_job(job, f"group-{options.group_id}", {**settings, **found}, False)
    except HorovodInternalError as error:
        raise translated(error) from None
    _jobs.append(job)
    return ProcessGroup(comm, job, options)


def _op(options: Any) -> Any:
    """The methods also take a reduction in place of their options, or nothing."""
    if isinstance(options, dist.ReduceOp.RedOpType):
        return dist.ReduceOp(options)
    return _SUM if options is None else getattr(options, "reduceOp", options)


def _root(options: Any) -> int:
    return getattr(options, "rootRank", options or 0)


def _list(tensors: Tensor | Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _lists(tensors: Any) -> list[list[Tensor]]:
    return [list(tensors)] if tensors and isinstance(tensors[0], Tensor) else list(tensors)


def _one(tensors: Tensor | Tensors) -> Tensor:
    if len(listed := _list(tensors)) != 1:
        raise ValueError(f"ringfuse takes one tensor from each process, not {len(listed)}")
    return listed[0]


class ProcessGroup(dist.ProcessGroup):
    # PyTorch asks a backend these two when it is given a `device_id`.
    supports_splitting = supports_coalescing = False

    def __init__(self, comm: Communicator, job: Job | None, options: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self._job, self._timeout, self._store = job, options.timeout, options.store
        self._name, self._description = options.group_id, "undefined"
        self._ranks = ProcessSet(range(comm.size))
        self._ranks._comm = comm
        self._completer = Completer()
        # Collectives whose results may still have to be copied to the caller's tensors.
        self._unfinished: collections.deque[Operation] = collections.deque()
        self._lock = threading.Lock()
        self._coalesced: list[Work] | None = None
        # A send or receive that has outlasted the group's timeout. It cannot be taken back.
        self._overdue: str | None = None

    def _communicator(self) -> Communicator:
        if self._overdue is not None:
            raise dist.DistBackendError(f"the group is unusable, since {self._overdue} timed out")
        if self._ranks._comm is None:
            raise dist.DistBackendError("the process group has been destroyed")
        return self._ranks._comm

    def _collective(
        self, options: Any, results: list[Tensor], call: Callable[[ProcessSet, bool], Any]
    ) -> Work:
        """Makes a call. If that fails before it is submitted, the other ranks' calls fail too."""
        comm, unfinished = self._communicator(), self._unfinished
        self._completer.wait_for_callbacks()
        with self._lock:
            while unfinished and unfinished[0].poll():
                unfinished.popleft()
        is_blocking = not getattr(options, "asyncOp", True) and not any(
            it.is_cuda for it in results
        )
        try:
            set_round_owed(True)
            operation = call(self._ranks, is_blocking and not unfinished)
        except BaseException as error:
            if set_round_owed(False):
                comm.refuse(UNNAMED, describe_error(error))
            if isinstance(error, HorovodInternalError):
                raise translated(error) from None
            raise
        if not isinstance(operation, Operation):
            return self._record(Work((), results, None))
        with self._lock:
            unfinished.append(operation)

        on_end = functools.partial(self._finish_through, operation)
        return self._record(Work([operation], results, self._completer, on_end=on_end))

    def _finish_through(self, last: Operation) -> None:
        """A program need not wait for a call at all, if it waits for a later one."""
        with self._lock:
            for _ in range(self._unfinished.index(last) + 1 if last in self._unfinished else 0):
                # The error of an earlier call belongs to that call's handle.
                with contextlib.suppress(Exception):
                    self._unfinished[0].wait()
                self._unfinished.popleft()

    def _transfer(self, tensors: Tensors, kind: str, peer: int | None, tag: int) -> Work:
        comm = self._communicator()
        try:
            set_round_owed(True)
            operation = operations.transfer(self._ranks, False, _one(tensors), kind, peer, tag)
        except BaseException as error:
            if set_round_owed(False):
                comm.refuse_transfer(kind, (peer, tag), describe_error(error))
            if isinstance(error, HorovodInternalError):
                raise translated(error) from None
            raise
        other = "any rank" if peer is None else f"rank {peer} of the group"
        title = f"the {kind} {'to' if kind == 'send' else 'from'} {other} with tag {tag}"
        # On a GPU a wait must not block until the end, so it cannot have a timeout.
        timeout = None if _one(tensors).is_cuda else self._timeout
        return self._record(
            Work(
                [operation],
                _list(tensors),
                None,
                timeout,
                title,
                on_timeout=functools.partial(setattr, self, "_overdue", title),
            )
        )

    def _record(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        return self._collective(
            opts,
            _list(tensors),
            lambda ranks, blocks: operations.allreduce(ranks, blocks, [_one(tensors)], _op(opts)),
        )

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._collective(
            opts,
            _list(tensors),
            lambda ranks, blocks: operations.allreduce(ranks, blocks, tensors, _op(opts)),
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        reduction = _op(op if isinstance(opts, int) else opts)
        return self._collective(
            opts,
            _list(tensors),
            lambda ranks, blocks: operations.reduce(
                ranks, blocks, _one(tensors), reduction, _root(opts)
            ),
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._collective(
            opts,
            _list(outputs),
            lambda ranks, blocks: operations.reduce_scatter(
                ranks, blocks, _one(outputs), _lists(inputs)[0], _op(opts)
            ),
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._collective(
            opts,
            _list(outputs),
            lambda ranks, blocks: operations.reduce_scatter_single(
                ranks, blocks, outputs, inputs, _op(opts)
            ),
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._collective(
            opts,
            _list(tensors),
            lambda ranks, blocks: operations.broadcast(ranks, blocks, _one(tensors), _root(opts)),
        )

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._gather(_lists(outputs), _list(inputs), None, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each rank, and not a list for each input."""
        return self._gather(list(zip(*outputs)), inputs, None, opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._gather(_lists(outputs), _list(inputs), _root(opts), opts)

    def _gather(
        self, lists: Sequence[Tensors], inputs: Tensors, root: int | None, opts: Any
    ) -> Work:
        results = [tensor for each in lists for tensor in each]
        return self._collective(
            opts,
            results,
            lambda ranks, blocks: operations.gather(ranks, blocks, lists, inputs, root),
        )

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._collective(
            opts,
            _list(outputs),
            lambda ranks, blocks: operations.all_gather_single(ranks, blocks, outputs, inputs),
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = next(iter(_lists(inputs)), [])
        return self._collective(
            opts,
            _list(outputs),
            lambda ranks, blocks: operations.scatter(
                ranks, blocks, _one(outputs), parts, _root(opts)
            ),
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        arguments = output, input, output_splits, input_splits
        return self._collective(
            opts,
            [output],
            lambda ranks, blocks: operations.all_to_all_single(ranks, blocks, *arguments),
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._collective(
            opts,
            _list(outputs),
            lambda ranks, blocks: operations.all_to_all(ranks, blocks, outputs, inputs),
        )

    def barrier(self, opts: Any = None) -> Work:
        """When this ends, so have this rank's earlier collectives on the group."""
        [own] = self._collective(None, [], operations.barrier).operations

        def finish() -> None:
            self._finish_through(own)
            confirm()

        timeout = getattr(opts, "timeout", None)
        timeout = timeout if timeout and timeout > timedelta() else None
        return Work([own], [], self._completer, timeout, "the barrier", on_end=finish)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._transfer(tensors, "send", dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._transfer(tensors, "receive", srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._transfer(tensors, "receive", None, tag)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, _device: object) -> None:
        """The engine fuses calls by itself, so this only collects their handles."""
        self._coalesced = []

    def _end_coalescing(self, _device: object) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work([each for work in works for each in work.operations], [], None)

    def shutdown(self) -> None:
        """Leaves the group. On rank 0 of a job, this waits until the other ranks have left too."""
        while self._unfinished:
            with contextlib.suppress(Exception):
                self._unfinished.popleft().wait()
        self._ranks._comm = None
        if self._job in _jobs:
            _jobs.remove(self._job)
            self._job.close()

    def abort(self) -> None:
        """Ends the group at once. If the group is a job, the other ranks' calls fail."""
        if self._job is not None:
            self._job.abort("it has aborted its process group")
        self._unfinished.clear()
        self.shutdown()

    # The base class keeps what follows in its backends, of which a Python group has none.

    def getBackendName(self) -> str:
        return "ringfuse"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name, _set_group_name = property(getGroupName), setGroupName
    group_desc, _set_group_desc = property(getGroupDesc), setGroupDesc

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, _device: object) -> ProcessGroup:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]]
