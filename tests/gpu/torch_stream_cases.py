"""Graphs, streams and failures with CUDA tensors. These run as the cases of torch_cases.py do."""

import io
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch_cases import (
    BACKEND,
    BUSY_CYCLES,
    CASES,
    RANK,
    SIZE,
    assert_host_runs_ahead,
    case,
    horovod,
    main,
    new_model,
    sgd,
)

CASES.clear()


def captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(11):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = step()
    return graph, result


def assert_replays_train(wrap):
    batches = torch.randn(SIZE, 16, 64, generator=torch.Generator().manual_seed(1)).cuda()

    def stepper(model, optimizer, batch):
        def step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    with torch.cuda.stream(torch.cuda.Stream()):
        model, optimizer = wrap(new_model())
    torch.cuda.synchronize()
    graph, _ = captured(stepper(model, optimizer, batches[RANK]))
    for _ in range(3):
        graph.replay()
    alone = new_model()
    step_alone = stepper(alone, sgd(alone), batches.flatten(0, 1))
    for _ in range(14):
        step_alone()
    assert_close(list(model.parameters()), list(alone.parameters()), rtol=1e-4, atol=1e-5)


@case
def graph_of_horovods_calls():
    hvd, values = horovod(), torch.ones(8, 3, device="cuda")

    def calls():
        total = hvd.synchronize(hvd.allreduce_async(values, op=hvd.Sum))
        largest, strided = hvd.grouped_allreduce([values, values.t()], op=hvd.Max)
        return total, largest, strided, hvd.allgather(values), hvd.broadcast(values, 1)

    graph, results = captured(calls)
    for turn in (1, 2):
        values.fill_(turn + 10 * RANK)
        graph.replay()
        expected = [[2 * turn + 10], [turn + 10], [turn + 10], [turn, turn + 10], [turn + 10]]
        assert [each.unique().tolist() for each in results] == expected


@case
def graph_of_a_step_with_the_optimizer():
    assert_replays_train(lambda model: (model, horovod().DistributedOptimizer(sgd(model))))


@case
def graph_of_a_step_with_ddp():
    dist.init_process_group(BACKEND)
    assert_replays_train(lambda model: (nn.parallel.DistributedDataParallel(model), sgd(model)))


@case
def compiled_tensor_parallel_model_with_graphs():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    dist.init_process_group(BACKEND)
    plan = {"2": parallel.ColwiseParallel(), "4": parallel.RowwiseParallel()}
    split = parallel.parallelize_module(new_model(), init_device_mesh("cuda", (SIZE,)), plan)
    compiled, alone = torch.compile(split, mode="reduce-overhead"), new_model()
    with torch.no_grad():
        for _ in range(5):
            batch = torch.randn(16, 64, device="cuda")
            assert_close(compiled(batch) + 0, alone(batch), rtol=1e-3, atol=1e-4)


@case
def future_does_not_hold_the_stream():
    dist.init_process_group(BACKEND)
    values = torch.ones(1024, device="cuda")
    for turn in range(6):
        values.fill_(1)
        torch.cuda.synchronize()
        if RANK == 1:
            torch.cuda._sleep(BUSY_CYCLES)
        future = dist.all_reduce(values, async_op=True).get_future()
        time.sleep(0.1)
        assert RANK == 1 or turn == 0 or torch.cuda.current_stream().query(), turn
        future.wait()
        assert values.unique().tolist() == [SIZE]


@case
def gradient_from_another_stream():
    hvd, side = horovod(), torch.cuda.Stream()
    first, second = (nn.Parameter(torch.ones(1 << 18, device="cuda")) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first, second], 0.0))

    def slowly(grad):
        torch.cuda._sleep(BUSY_CYCLES // 10)
        return grad * 1

    for turn in range(1, 5):
        optimizer.zero_grad()
        early = first.sum()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            scaled = second * (turn * (RANK + 1.0))
            scaled.register_hook(slowly)
            late = scaled.sum()
        torch.cuda.current_stream().wait_stream(side)
        (early + late).backward()
        assert second.grad.unique().tolist() == [1.5 * turn]
        optimizer.step()


@case
def sharded_step_does_not_hold_the_host():
    model, batch = new_model(), torch.ones(4, 64, device="cuda")
    stepper = horovod().DistributedOptimizer(sgd(model), shard=True)

    def step():
        stepper.zero_grad()
        model(batch).sum().backward()
        stepper.step()

    step()
    assert_host_runs_ahead(step)


@case
def sharded_step_under_a_scaler_does_not_hold_the_host():
    model, batch, scaler = new_model(), torch.ones(4, 64, device="cuda"), torch.amp.GradScaler()
    fused = torch.optim.AdamW(model.parameters(), fused=True)
    stepper = horovod().DistributedOptimizer(fused, shard=True)

    def step():
        stepper.zero_grad()
        scaler.scale(model(batch).mean()).backward()
        scaler.step(stepper)
        scaler.update()

    step()
    assert_host_runs_ahead(step)


@case
def gradients_that_begin_to_differ_are_reduced_or_reported():
    hvd, model = horovod(), new_model()
    stepper = hvd.DistributedOptimizer(sgd(model), model.named_parameters())

    def step(noise, synchronizes=False):
        stepper.zero_grad()
        model(torch.ones(4, 64, device="cuda")).square().mean().backward()
        model[2].weight.grad.add_(noise)
        if synchronizes:
            stepper.synchronize()
        stepper.step()

    for _ in range(3):
        step(0.001)
    step(0.001 * RANK)
    with pytest.raises(hvd.HorovodInternalError, match=r"2\.weight.*synchronize"):
        step(0.001)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(stepper, 0)
    step(0.001 * RANK, synchronizes=True)
    for _ in range(3):
        step(0.001 * RANK)
    weights = hvd.allgather(model[2].weight.detach()[None])
    assert torch.equal(weights[0], weights[1])


@case
def sharded_gradients_that_begin_to_differ_are_reported():
    hvd, model = horovod(), new_model()
    stepper = hvd.DistributedOptimizer(sgd(model), shard=True)
    with pytest.raises(hvd.HorovodInternalError, match="the gradients of the step before"):
        for noise in (1, 1, 1, RANK, 1):
            stepper.zero_grad()
            model(torch.ones(4, 64, device="cuda")).square().mean().backward()
            model[2].weight.grad.add_(0.001 * noise)
            stepper.step()


@case
def mismatch_after_the_launch_saves_nothing():
    hvd, values = horovod(), torch.ones(10, device="cuda")
    for _ in range(5):
        hvd.synchronize(hvd.allreduce_async_(values))
    time.sleep(RANK)
    with pytest.raises(hvd.HorovodInternalError, match=r"f32\[10\].*f32\[9\]"):
        hvd.synchronize(hvd.allreduce_async_(values[RANK:]))
        torch.save(values, io.BytesIO())


@case
def dead_rank_behind_a_full_queue_of_kernels():
    hvd, values = horovod(), torch.ones(10, device="cuda")
    for _ in range(5):
        hvd.synchronize(hvd.allreduce_async_(values.mul_(1)))
    hvd.barrier()
    if RANK == 1:
        time.sleep(1)
        os._exit(0)
    start = time.perf_counter()
    with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
        while True:
            hvd.synchronize(hvd.allreduce_async_(values))
            for _ in range(100):
                values.mul_(1)
    assert time.perf_counter() - start < 10


if __name__ == "__main__":
    main()
