import copy
import warnings

import pytest
import torch
from models import (
    assert_equal_on_all_ranks,
    assert_like,
    loss_of,
    mean_loss,
    network,
    pair,
    scaler_for,
    sgd,
)
from torch import nn
from torch.optim import SGD, Adam
from torch.testing import assert_close

import ringfuse.torch as hvd


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"groups": 3}, {"gradient_predivide_factor": 4.0}, {"compression": hvd.Compression.fp16}],
)
def test_training_equals_one_process(rank, options, set_to_none):
    model, optimizer, reference, plain = pair(sgd, **options)
    assert isinstance(optimizer, SGD) and type(optimizer).__name__ == "SGD"
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2) for each in (optimizer, plain)]
    for step in range(5):
        for each, loss in [
            (optimizer, loss_of(model, step, rank)),
            (plain, mean_loss(reference, step)),
        ]:
            each.zero_grad(set_to_none=set_to_none)
            loss.backward()
            each.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_like(model, reference, **({"atol": 1e-3, "rtol": 0} if "compression" in options else {}))


def test_ten_batches_accumulating_four_over_three_epochs(rank):
    model, optimizer, reference, plain = pair(sgd, backward_passes_per_step=2)
    optimizer.set_backward_passes_per_step(4)
    for step in range(30):
        loss_of(model, step, rank).backward()
        mean_loss(reference, step).backward()
        if step % 10 in (3, 7, 9):
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
    assert_like(model, reference, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_parameter_that_only_rank_0_uses_and_one_that_nobody_does(rank, size, is_grouped):
    shared, own, unused = (nn.Parameter(torch.ones(1)) for _ in range(3))
    plain = SGD([shared, own, unused], lr=1, weight_decay=0.5)
    optimizer = hvd.DistributedOptimizer(
        plain, groups=[[shared, own, unused]] if is_grouped else None
    )
    (shared + (4 * own if rank == 0 else 0)).backward()
    optimizer.step()
    assert_close(own.grad, torch.tensor([4 / size]))
    assert unused.grad is None and unused == 1


def test_two_optimizers_each_own_a_weight(rank):
    model, reference = network(), network()
    layers = [model[0], model[2]]
    optimizers = [
        hvd.DistributedOptimizer(sgd(it.parameters()), it.named_parameters()) for it in layers
    ]
    loss_of(model, 0, rank).backward()
    mean_loss(reference, 0).backward()
    for each in [*optimizers, sgd(reference.parameters())]:
        each.step()
    assert_like(model, reference)


def test_freezing_and_thawing_and_a_second_optimizer_for_the_same_weights(rank):
    model, optimizer, reference, plain = pair(sgd)
    for step in range(6):
        if step == 4:
            old, plain = optimizer, sgd(reference.parameters())
            optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
        for each, net in [(optimizer, model), (plain, reference)]:
            net[0].requires_grad_(step % 2 == 1)
            each.zero_grad()
            (loss_of(net, step, rank) if net is model else mean_loss(net, step)).backward()
            each.step()
    old.zero_grad()
    assert_like(model, reference)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("style", ["plain", "clip", "horovod"])
def test_when_one_rank_overflows_all_skip_the_step(rank, style):
    model, optimizer, reference, plain = pair(sgd)
    scaler = scaler_for(model)
    for step in range(6):
        model.zero_grad()
        overflow = torch.inf if (step, rank) == (3, 0) else 1
        scaler.scale(loss_of(model, step, rank) * overflow).backward()
        if style == "horovod":
            optimizer.synchronize()
        if style != "plain":
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        with optimizer.skip_synchronize() if style == "horovod" else warnings.catch_warnings():
            scaler.step(optimizer)
        scaler.update()
        if step != 3:
            plain.zero_grad()
            mean_loss(reference, step).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 1e9 if style == "plain" else 0.05)
            plain.step()
    assert scaler.get_scale() == 512
    assert_like(model, reference)


@pytest.mark.filterwarnings("error")
def test_step_after_synchronize_reduces_nothing_again_and_hooks_run_once(rank, size):
    weight, steps = nn.Parameter(torch.zeros(1)), []
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=1), op=hvd.Sum)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.register_step_post_hook(lambda stepped, *_: steps.append(stepped))
    for _ in range(2):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.synchronize()
        optimizer.step()
    assert (weight, steps) == (-2 * size, [optimizer] * 2)


def test_what_would_race_with_the_reduction_comes_after_it(rank):
    model, optimizer, reference, plain = pair(sgd)
    for net, each, loss in [
        (model, optimizer, lambda step: loss_of(model, step, rank)),
        (reference, plain, lambda step: mean_loss(reference, step)),
    ]:
        loss(0).backward()
        each.zero_grad()
        loss(1).backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.01)
        loss(2).backward()
        each.step()
    assert_like(model, reference)


def test_bad_arguments():
    model = network()
    named = list(model.named_parameters())
    for options in [
        {"named_parameters": named[1:]},
        {"named_parameters": [("same", each) for _, each in named]},
        {"named_parameters": list(model.parameters())},
        {"groups": -1},
        {"groups": [[named[0][1]], [named[0][1]]]},
        {"op": hvd.Sum, "gradient_predivide_factor": 2},
        {"backward_passes_per_step": 0},
    ]:
        with pytest.raises(ValueError):
            hvd.DistributedOptimizer(sgd(model.parameters()), **options)


def test_a_closure_is_reduced_at_each_evaluation(rank):
    model, optimizer, reference, plain = pair(lambda it: torch.optim.LBFGS(it, max_iter=3))

    def closure(each, loss):
        each.zero_grad()
        loss.backward()
        return loss

    optimizer.step(lambda: closure(optimizer, loss_of(model, 0, rank)))
    plain.step(lambda: closure(plain, mean_loss(reference, 0)))
    assert_like(model, reference, atol=1e-4, rtol=1e-4)


def test_adasum_combines_the_changes(rank, size):
    weight = nn.Parameter(torch.zeros(size))
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=0.5), op=hvd.Adasum)
    weight[rank].backward()
    optimizer.step()
    assert weight.tolist() == [-0.5] * size


def test_an_optimizer_of_a_process_set(rank, size, several):
    subset, weight = hvd.add_process_set(range(1, size)), nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=1), op=hvd.Sum, process_set=subset)
    (weight * (rank + 1)).backward()
    optimizer.step()
    assert -weight == (sum(range(2, size + 1)) if rank else 1)
    hvd.remove_process_set(subset)


def test_state_is_broadcast_also_to_an_optimizer_that_has_none(rank, size):
    model, root = network(seed=rank), size - 1
    model.register_parameter("tied", model[0].weight)
    optimizer = Adam(model.parameters(), lr=0.1 * (rank + 1), betas=(0.5 + rank / 10, 0.9))
    if rank == root:
        loss_of(model, 0, 0).backward()
        optimizer.step()
    expected = hvd.broadcast_object(copy.deepcopy(optimizer.state_dict()), root)
    hvd.broadcast_parameters(model.state_dict(), root)
    hvd.broadcast_parameters(model.named_parameters(), root)
    hvd.broadcast_optimizer_state(optimizer, root)
    assert_equal_on_all_ranks(model)
    assert optimizer.state_dict()["param_groups"] == expected["param_groups"]
    assert_close(optimizer.state_dict()["state"], expected["state"], check_device=False)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_uneven_epochs_with_dense_and_sparse_gradients(rank, size, sparse_as_dense):
    torch.manual_seed(0)
    table, head = nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1)
    model, batches = nn.Sequential(table, head), [2, 3, 5][:size]
    sparse = (Adam if sparse_as_dense else torch.optim.SparseAdam)(table.parameters(), lr=0.01)
    optimizers = [
        hvd.DistributedOptimizer(sparse, sparse_as_dense=sparse_as_dense),
        hvd.DistributedOptimizer(Adam(head.parameters(), lr=0.01)),
    ]
    for epoch in range(6):
        for batch in range(batches[rank]):
            model.zero_grad()
            # In one step only the last rank looks anything up.
            ids = torch.tensor([rank, 3 + batch, 3 + batch, 10 + epoch])
            rows = table(ids) if batch != 1 or rank == size - 1 else torch.ones(4)
            head(rows).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            assert_equal_on_all_ranks(model)
        newest = copy.deepcopy(model)
        assert hvd.join_and_sync(model, *optimizers) == size - 1
        assert_like(model, newest if rank == size - 1 else model)
        assert optimizers[1].state[head.bias]["step"] == (epoch + 1) * batches[-1]


def test_the_hook_puts_ringfuse_under_distributed_data_parallel(rank, size, tmp_path):
    store = hvd.broadcast_object(f"file://{tmp_path}/store")
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    model, reference = network(), network()
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5)
    wrapped.register_comm_hook(None, hvd.allreduce_hook)
    for step in range(3):
        loss_of(wrapped, step, rank).backward()
        mean_loss(reference, step).backward()
    assert_close([it.grad for it in model.parameters()], [it.grad for it in reference.parameters()])
    hvd.barrier()
    torch.distributed.destroy_process_group()


def test_an_optimizer_that_only_one_rank_has_made_disturbs_nothing(rank):
    if rank == 0:
        pair(sgd)
    model, optimizer, _, _ = pair(sgd)
    loss_of(model, 0, rank).backward()
    optimizer.step()
    assert_equal_on_all_ranks(model)


def test_a_gradient_that_is_assigned_after_backward_does_not_part_the_ranks(rank, several):
    model, optimizer, _, _ = pair(sgd)
    loss_of(model, 0, rank).backward()
    model[0].bias.grad = model[0].bias.grad + rank
    model[2].bias.grad = None
    optimizer.step()
    assert model[2].bias.grad is None
    assert_equal_on_all_ranks(model)


def test_two_optimizers_of_one_parameter_reduce_it_once(size):
    weight = nn.Parameter(torch.zeros(1))
    optimizers = [hvd.DistributedOptimizer(SGD([weight], lr=1), op=hvd.Sum) for _ in range(2)]
    for step in range(4):
        optimizers[step % 2].zero_grad()
        weight.sum().backward()
        optimizers[step % 2].step()
    assert weight == -4 * size


def test_a_dense_gradient_that_a_rank_is_still_accumulating_meets_a_sparse_one(rank, size, several):
    table, other = nn.Embedding(2, 1, sparse=rank == 0), nn.Parameter(torch.zeros(1))
    optimizers = [
        hvd.DistributedOptimizer(SGD([each], lr=1), op=hvd.Sum, backward_passes_per_step=passes)
        for each, passes in [(table.weight, 2), (other, 1)]
    ]
    for index in range(2):
        (other + (table(torch.tensor(0)) if rank == 0 or index == 0 else 0)).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert table.weight.grad.tolist() == [[size + 1], [0]]


def test_a_gradient_that_is_sparse_on_only_one_rank_becomes_dense(rank, several):
    table = nn.Embedding(2, 2, sparse=rank == 0)
    optimizer = hvd.DistributedOptimizer(SGD(table.parameters(), lr=1))
    for _ in range(2):
        optimizer.zero_grad()
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
        assert table.weight.grad.tolist() == [[1, 1], [0, 0]]


def test_a_member_of_a_group_may_be_frozen_within_an_accumulation(rank, size):
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(4)]
    optimizer = hvd.DistributedOptimizer(
        SGD(weights, lr=1), op=hvd.Sum, backward_passes_per_step=2, groups=[weights[:3]]
    )
    optimizer.step()
    weights[0].backward()
    weights[0].requires_grad_(False)
    # Only on rank 0 is the rest of the group whole before the pass ends.
    (weights[3] * 1 + weights[1] * 1 + (weights[2] * 1 if rank == 0 else 0)).backward()
    optimizer.step()
    assert weights == [-size, -size, -1, -size]
