"""The collectives in graphs. Each graph must do on new inputs what the plain function does."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import ringfuse.torch as hvd

pytestmark = pytest.mark.filterwarnings("ignore:.*(trace|deprecated)")


def in_place(values):
    own = [values.detach() * 1, values.detach() * 2, values.detach() * 3]
    hvd.allreduce_(own[0], name="in place", op=hvd.Max)
    hvd.grouped_allreduce_(own[:2], op=hvd.Sum)
    hvd.broadcast_(own[2], hvd.size() - 1)
    hvd.barrier()
    return values * own[0] + own[1] - own[2]


def asynchronous(values):
    handles = [hvd.allreduce_async(values), hvd.broadcast_async(values, 0)]
    handles.append(hvd.allreduce_async_(values.detach() * 2))
    return values * sum(map(hvd.synchronize, handles))


CALLS = {
    "allreduce": lambda it: hvd.allreduce(it * 2, op=hvd.Sum, prescale_factor=0.5) / hvd.size(),
    "compressed": lambda it: hvd.allreduce(it, name="x", compression=hvd.Compression.fp16),
    "grouped": lambda it: sum(hvd.grouped_allreduce([it, it * it])),
    "broadcast": lambda it: hvd.broadcast(it, 0) * (hvd.rank() + 1),
    "allgather": lambda it: hvd.allgather(it[: hvd.rank() + 1]) * 2,
    "reducescatter": lambda it: hvd.reducescatter(it[:5], op=hvd.Sum),
    "alltoall": lambda it: hvd.alltoall(it, list(range(hvd.size())))[0] * 2,
    "in place": in_place,
    "asynchronous": asynchronous,
}


def inputs(step):
    return (torch.arange(12.0).view(6, 2) * (step + 1) + hvd.rank()).requires_grad_()


def with_gradient(function, step):
    result = function(values := inputs(step))
    return result, torch.autograd.grad(result.square().sum(), values)


def assert_same(graph, function):
    for step in (1, 2):
        assert_close(with_gradient(graph, step), with_gradient(function, step))


@pytest.mark.parametrize("name", CALLS)
def test_make_fx_and_jit_trace(name):
    function, graph = CALLS[name], make_fx(CALLS[name])(inputs(0))
    if name in ("in place", "asynchronous"):
        # make_fx leaves `detach` out of its graph, which changes the gradient.
        assert_close(graph(inputs(1)), function(inputs(1)))
    else:
        assert_same(graph, function)
    # PyTorch 2.16 has dropped TorchScript.
    if hasattr(torch.jit, "trace"):
        assert_same(torch.jit.trace(function, inputs(0), check_trace=False), function)


@pytest.mark.parametrize("name", CALLS)
def test_torch_compile(name):
    torch._dynamo.reset()
    is_whole = torch.__version__ >= "2.10" and name != "asynchronous"
    assert_same(torch.compile(CALLS[name], backend="aot_eager", fullgraph=is_whole), CALLS[name])


def test_torch_export():
    class Model(torch.nn.Module):
        def forward(self, values):
            return CALLS["allreduce"](values) + CALLS["broadcast"](values)

    if torch.__version__ >= "2.10":
        exported = torch.export.export(Model(), (inputs(0),)).module()
        assert_close(exported(inputs(1)), Model()(inputs(1)))
    else:
        with pytest.raises(RuntimeError, match="needs PyTorch 2.10"):
            make_fx(Model(), tracing_mode="fake")(inputs(0))


def test_a_compiled_call_is_made_although_only_one_rank_uses_its_result(rank, size):
    def function(values):
        first, second = hvd.allreduce(values, op=hvd.Sum), hvd.allreduce(values * 2, op=hvd.Sum)
        return first if rank == 0 else second

    result = torch.compile(function, backend="aot_eager")(torch.ones(2))
    assert result.tolist() == [size * (2 if rank else 1)] * 2


def test_a_compiled_training_step_with_batch_norm_objects_and_a_join():
    def trained(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), hvd.SyncBatchNorm(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

        def step(values):
            hvd.broadcast_parameters(model.state_dict(), 0)
            optimizer.zero_grad()
            (model(values) * hvd.broadcast_object(3)).sin().sum().backward()
            optimizer.step()
            hvd.join()

        step = wrap(step)
        for number in range(3):
            step(inputs(number).detach())
        return model.state_dict()

    assert_close(trained(lambda it: torch.compile(it, backend="aot_eager")), trained(lambda it: it))


def test_what_has_no_operator_is_refused_while_tracing():
    sparse = torch.ones(2).to_sparse()
    with pytest.raises(RuntimeError, match="join cannot be traced"):
        make_fx(lambda: hvd.join())()
    with (
        pytest.raises(RuntimeError, match="cannot be traced"),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        hvd.sparse_allreduce_async(sparse, None, hvd.Sum)


def test_the_profiler_sees_a_call():
    with torch.profiler.profile() as profile:
        hvd.allreduce(torch.ones(2))
    assert "ringfuse:allreduce" in [event.name for event in profile.events()]


def test_a_tensor_that_wraps_another_is_read_and_written(size):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    plain = torch.ones(3)[1:]
    assert hvd.allgather(AsyncCollectiveTensor(plain)).tolist() == [1] * 2 * size
    hvd.synchronize(hvd.allreduce_async_(AsyncCollectiveTensor(plain), op=hvd.Sum))
    assert plain.tolist() == [size] * 2


def test_calls_on_the_same_memory_take_effect_in_order(size):
    values = torch.ones(1 << 16)
    handles = [hvd.allreduce_async_(values, op=hvd.Sum) for _ in range(2)]
    gathering = hvd.allgather_async(values)
    hvd.allreduce_(values, op=hvd.Sum)
    assert hvd.synchronize(gathering).unique().tolist() == [size**2]
    assert [hvd.synchronize(it).unique().item() for it in handles] == [size**3] * 2
