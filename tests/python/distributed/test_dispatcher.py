"""What depends on PyTorch's dispatcher: compiling, tracing, profiling and the flight recorder."""

import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

IS_BACKEND = hasattr(dist, "BackendBase")


def doubled_sum(values):
    dist.all_reduce(doubled := values * 2)
    return doubled + 1


def test_compiled_ddp(rank, size):
    torch.manual_seed(0)
    plain = nn.Linear(4, 4)
    model = torch.compile(DistributedDataParallel(plain), backend="aot_eager")
    for _ in range(3):
        model(torch.full((2, 4), float(rank))).sum().backward()
    assert plain.weight.grad.unique().tolist() == [3 * (size - 1)]


def test_dynamo_compiles_a_call_or_breaks_its_graph_and_never_enters_ringfuse(rank, size):
    def calls(values):
        total = doubled_sum(values)
        dist.broadcast(first := total + rank, 0)
        work = dist.all_reduce(first, async_op=True)
        dist.barrier()
        work.wait()
        return first + dist.all_reduce(values + 0, async_op=True).get_future().wait()[0]

    def backend(graph, _):
        assert not any("ringfuse/torch" in (it.stack_trace or "") for it in graph.graph.nodes)
        return graph

    with warnings.catch_warnings(record=True) as caught:
        compiled = torch.compile(calls, backend=backend)
        for value in (1.0, 2.0):
            expected = size * (2 * size * value + 1) + size * value
            assert compiled(torch.full((2,), value)).tolist() == [expected] * 2
    assert not [str(it.message) for it in caught if "ringfuse" in str(it.message)]


def test_tracing_records_a_call_or_refuses_it(size):
    if IS_BACKEND:
        assert "allreduce" in make_fx(doubled_sum)(torch.ones(2)).code
        with FakeTensorMode():
            assert doubled_sum(torch.ones(2)).shape == (2,)
    else:
        for trace in (make_fx(doubled_sum), lambda it: torch.jit.trace(doubled_sum, it)):
            with pytest.raises(RuntimeError, match="can be traced from PyTorch 2.16 on"):
                trace(torch.ones(2))
    assert doubled_sum(torch.ones(2)).tolist() == [2 * size + 1] * 2


def test_a_tensor_that_wraps_another_is_read_and_written(rank, size):
    own, parts = torch.full((2,), rank), [torch.zeros(2, dtype=torch.int64) for _ in range(size)]
    dist.all_gather(list(map(AsyncCollectiveTensor, parts)), AsyncCollectiveTensor(own))
    dist.all_reduce(AsyncCollectiveTensor(own), async_op=True).wait()
    assert_close((parts, own), ([torch.full((2,), it) for it in range(size)], sum(parts)))


def test_the_profiler_sees_blocking_and_asynchronous_calls():
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    names = {event.name for event in profile.events()}
    assert names >= {"c10d::allreduce_", "ringfuse:all_reduce", "ringfuse:broadcast"}


@pytest.mark.needs(IS_BACKEND)
def test_the_flight_recorder_tells_finished_calls_from_a_pending_one(rank):
    def latest(count):
        dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(backend="ringfuse"))
        return [(it["profiling_name"], it["retired"]) for it in dump["entries"][-count:]]

    dist.all_reduce(torch.ones(2))
    dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    work = dist.irecv(torch.ones(1), rank)
    *finished, (_, is_retired) = latest(3)
    dist.isend(torch.ones(1), rank).wait()
    work.wait()
    assert finished == [("ringfuse:all_reduce", True), ("ringfuse:broadcast", True)]
    assert not is_retired


@pytest.mark.needs(hasattr(dist, "gather_single"))
def test_gather_single(rank, size):
    whole = torch.zeros(size, 2) if rank == 1 else None
    dist.gather_single(torch.full((2,), float(rank)), whole, 1)
    assert rank != 1 or whole[:, 0].tolist() == list(range(size))


@pytest.mark.needs(hasattr(functional, "allow_inflight_collective_as_graph_input_ctx"))
def test_a_blocking_call_has_a_handle_while_pytorch_registers_them_for_graphs(size):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(values := torch.ones(2))
        assert functional.wait_tensor(values).tolist() == [size, size]
