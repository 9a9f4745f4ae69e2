"""`shard=True` equals one process with the plain optimizer."""

import copy
import json
import pickle

import numpy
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
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

import ringfuse.torch as hvd
from ringfuse.torch._ops.plain import Parcel


def adam(parameters):
    return optim.Adam(parameters, lr=0.05)


def step_both(model, optimizer, reference, plain, steps):
    for step in steps:
        optimizer.zero_grad(), plain.zero_grad()
        loss_of(model, step, hvd.rank()).backward()
        mean_loss(reference, step).backward()
        optimizer.step(), plain.step()


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "SGD",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "Adagrad",
        "Adadelta",
        "RMSprop",
        "Rprop",
        "ASGD",
    ],
)
def test_every_element_wise_optimizer_and_its_consolidated_state(kind, foreach):
    options = {"momentum": 0.9} if kind in ("SGD", "RMSprop") else {}
    both = pair(lambda it: getattr(optim, kind)(it, 0.01, foreach=foreach, **options), shard=True)
    model, optimizer, reference, plain = both
    for steps in (range(3), range(3, 5)):
        step_both(*both, steps)
        assert_like(model, reference)
        optimizer.consolidate_state_dict()
        # The reference adds the gradients in another order, and RMSprop magnifies that rounding.
        states = optimizer.state_dict()["state"], plain.state_dict()["state"]
        assert_close(*states, rtol=1e-4, atol=1e-5)


def test_each_rank_keeps_only_its_share_of_the_state(rank, size):
    weights = [nn.Parameter(torch.ones(shape)) for shape in [(1, 600), (), (6, 3, 2, 2)]]
    weights[2].data = weights[2].data.contiguous(memory_format=torch.channels_last)
    optimizer = hvd.DistributedOptimizer(adam(weights), shard=True)
    sum(each.sum() for each in weights).backward()
    optimizer.step()
    kept = [optimizer.state[each]["exp_avg"].plain for each in weights]
    sizes = [each.untyped_storage().nbytes() // 4 for each in kept]
    assert sizes == [600 // size, int(rank == 0), 72 // size]
    assert_close(weights, [torch.full_like(each, 0.95) for each in weights])


def test_other_optimizers_are_refused_by_name():
    class Lars(optim.SGD):
        def step(self, closure=None):
            pass

    for kind in (optim.LBFGS, optim.SparseAdam, Lars):
        with pytest.raises(ValueError, match=f"cannot be used with {kind.__name__}"):
            hvd.DistributedOptimizer(kind(list(network().parameters()), lr=1), shard=True)
    with pytest.raises(ValueError, match="Adasum"):
        hvd.DistributedOptimizer(sgd(network().parameters()), op=hvd.Adasum, shard=True)


def test_split_state_is_never_saved_by_mistake(several):
    both = pair(adam, shard=True)
    step_both(*both, [0])
    for save in (lambda it: it.state_dict(), copy.deepcopy):
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            save(both[1])
    hvd.broadcast_optimizer_state(both[1], 1)
    assert_close(copy.deepcopy(both[1]).state_dict()["state"], both[3].state_dict()["state"])


def test_state_moves_between_the_plain_optimizer_and_any_number_of_ranks(several):
    model, optimizer, reference, plain = both = pair(adam, shard=True)
    step_both(*both, range(2))
    optimizer.consolidate_state_dict()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    step_both(*both, range(2, 4))
    # The sharded optimizer goes back to that state, on all ranks and then on rank 0 alone.
    alone = hvd.add_process_set([0])
    fewer = hvd.DistributedOptimizer(
        adam((own := network()).parameters()), process_set=alone, shard=True
    )
    for weights, state in [(model, optimizer), (reference, plain), (own, fewer)]:
        weights.load_state_dict(saved[0]), state.load_state_dict(copy.deepcopy(saved[1]))
    step_both(*both, [7])
    mean_loss(own, 7).backward()
    fewer.step()
    assert_like(model, reference)
    assert_close(own.state_dict(), reference.state_dict())
    del both, optimizer, state
    hvd.join()
    hvd.remove_process_set(alone)


@pytest.mark.parametrize("batches", [[4, 4, 4], [2, 5, 0], [5, 1, 3]])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_uneven_epochs_with_clipping_a_scaler_a_scheduler_and_hooks(rank, size, batches):
    model, optimizer, reference, plain = pair(adam, shard=True)
    schedulers = [optim.lr_scheduler.ExponentialLR(it, 0.9) for it in (optimizer, plain)]
    scaler, seen, batches = scaler_for(model), [], batches[:size]
    optimizer.register_step_post_hook(
        lambda it, *_: seen.append(it.param_groups[0]["params"][0] + 0)
    )
    for _ in range(2):
        for step in range(batches[rank]):
            optimizer.zero_grad()
            overflows = step == 1 and rank == batches.index(max(batches))
            scaler.scale(loss_of(model, step, rank) * (torch.inf if overflows else 1)).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer), scaler.update(), schedulers[0].step()
            hvd.allreduce(torch.ones(1), name="loss")
            assert step == 1 or seen.pop().equal(model[0].weight)
        assert batches[hvd.join_and_sync(model, optimizer, scaler, schedulers[0])] == max(batches)
        for step in range(max(batches)):
            plain.zero_grad()
            active = [each for each in range(size) if step < batches[each]]
            (sum(loss_of(reference, step, each) for each in active) / size).backward()
            clip_grad_norm_(reference.parameters(), 0.1)
            if step != 1:
                plain.step()
            schedulers[1].step()
        assert_like(model, reference)
    optimizer.consolidate_state_dict()
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def test_a_closure_a_frozen_layer_and_a_new_group(rank):
    model, reference = network(), network()
    optimizer = hvd.DistributedOptimizer(sgd(model[0].parameters()), shard=True)
    plain = sgd(reference[0].parameters())
    for step in range(4):
        for net, it, loss in [
            (model, optimizer, lambda net, step: loss_of(net, step, rank)),
            (reference, plain, mean_loss),
        ]:
            net[0].bias.requires_grad_(step != 2)
            if step == 1:
                it.add_param_group({"params": net[2].parameters(), "lr": 0.3})

            def closure(net=net, loss=loss, step=step):
                net.zero_grad()
                (value := loss(net, step)).backward()
                return value

            assert it.step(closure).requires_grad
    assert_like(model, reference)


def test_two_models_of_one_shape_stay_apart_in_an_uneven_epoch(rank, size):
    models, references = ([network(seed) for seed in (1, 2)] for _ in range(2))
    ours = [hvd.DistributedOptimizer(adam(each.parameters()), shard=True) for each in models]
    for model, optimizer, reference in zip(models, ours, references):
        if rank == 0:
            loss_of(model, 0, 0).backward()
            optimizer.step()
        (loss_of(reference, 0, 0) / size).backward()
        adam(reference.parameters()).step()
    assert hvd.join() == 0
    for model, reference in zip(models, references):
        assert_like(model, reference)


def test_a_join_does_not_depend_on_which_ranks_still_have_an_unused_optimizer(rank, size):
    kept = pair(adam, shard=True) if rank == 0 else None
    hvd.join()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == size
    del kept


def test_a_call_of_one_active_rank_may_be_open_while_joined_ranks_are_recalled(rank, size):
    model, optimizer, _, _ = pair(adam, shard=True)
    if rank < size - 1:
        early = hvd.allreduce_async(torch.ones(1), op=hvd.Sum) if rank == 0 else None
        loss_of(model, 0, rank).backward()
        optimizer.step()
        handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum) if early is None else early
        assert hvd.synchronize(handle) == size - 1
    assert hvd.join() < max(size - 1, 1)
    assert_equal_on_all_ranks(model)


def test_parameters_in_another_order_are_an_error(rank, several):
    named = [(name, nn.Parameter(torch.ones(6))) for name in ("q", "k")[:: 1 if rank else -1]]
    optimizer = hvd.DistributedOptimizer(adam([each for _, each in named]), named, shard=True)
    sum(each.sum() for _, each in named).backward()
    with pytest.raises(hvd.HorovodInternalError, match="in the same order"):
        optimizer.step()


def test_a_transposed_parameter_with_a_fused_optimizer():
    ours, plain = (nn.Parameter(torch.arange(35.0).view(5, 7).t()) for _ in range(2))
    fused = {"fused": ours.is_cuda or torch.__version__ >= "2.4"}
    sharded = hvd.DistributedOptimizer(optim.AdamW([ours], 0.1, **fused), shard=True)
    for weight, optimizer in [(ours, sharded), (plain, optim.AdamW([plain], 0.1))]:
        weight.sin().sum().backward()
        optimizer.step()
    assert_close(ours, plain)


def zero_moments(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()


def move_state(optimizer):
    for state in optimizer.state.values():
        state.update({key: it.to(it.device, copy=True) for key, it in state.items()})


def move_data_on_rank_0(optimizer):
    for parameter, state in optimizer.state.items() if hvd.rank() == 0 else []:
        state["exp_avg"].data = state["exp_avg"].data.to(parameter, copy=True)


def halve_moments(optimizer):
    for state in optimizer.state.values():
        state.update(exp_avg=0.5 * state["exp_avg"], exp_avg_sq=state["exp_avg_sq"] / 2)


@pytest.mark.parametrize(
    "change",
    [lambda it: it.state.clear(), zero_moments, move_state, move_data_on_rank_0, halve_moments],
)
def test_a_change_of_the_state_has_the_effect_that_it_has_unsharded(change):
    model, optimizer, reference, plain = both = pair(adam, shard=True)
    step_both(*both, range(2))
    change(optimizer), change(plain)
    step_both(*both, range(2, 4))
    assert_like(model, reference)


@pytest.mark.parametrize("use", [torch.norm, copy.deepcopy, lambda it: it[0], lambda it: it.shape])
def test_a_use_that_needs_the_whole_state_is_an_error(use):
    model, optimizer, _, _ = both = pair(adam, shard=True)
    step_both(*both, [0])
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        use(optimizer.state[model[0].bias]["exp_avg"])


def test_another_memory_format_does_not_mix_up_the_state():
    model, _, _, _ = both = pair(adam, shard=True)
    step_both(*both, [0])
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        step_both(*both, [1])


@pytest.mark.parametrize("change", [lambda it: it.state.clear(), zero_moments])
def test_a_change_of_the_state_on_one_rank_is_an_error(rank, several, change):
    both = pair(adam, shard=True)
    step_both(*both, [0])
    if rank == 0:
        change(both[1])
    with pytest.raises(hvd.HorovodInternalError, match="the same changes to the optimizer's state"):
        step_both(*both, [1])


def test_a_joined_rank_follows_what_the_others_do_to_the_weights_and_the_state(rank):
    model, optimizer, reference, plain = pair(adam, shard=True, op=hvd.ActiveAverage)
    for net, each in [(model, optimizer), (reference, plain)]:
        for step in range(4 if rank == 0 or net is reference else 0):
            each.zero_grad()
            loss_of(net, step, 0).backward()
            net[0].weight.data.clamp_(-0.1, 0.1)
            if step == 2:
                each.state.clear()
            each.step()
    hvd.join()
    assert_like(model, reference)


def test_neither_a_join_nor_a_step_unpickles(rank, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("something is unpickled")

    model, optimizer, reference, plain = pair(adam, shard=True, op=hvd.ActiveAverage)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, refuse)
    monkeypatch.setattr(torch, "load", refuse)
    for net, each in [(model, optimizer), (reference, plain)]:
        for step in range(4 if rank == 0 or net is reference else 1):
            each.param_groups[0].update(lr=0.1 / (step + 1), betas=(0.8, 0.9), own=refuse)
            each.zero_grad()
            loss_of(net, step, 0).backward()
            each.step()
            if step == 1 and each is optimizer:
                optimizer.consolidate_state_dict()
    assert hvd.join() == 0
    assert_like(model, reference)


def test_an_object_in_the_state_fails_on_all_ranks_if_a_joined_rank_needs_it(rank, several):
    model, optimizer, _, _ = pair(adam, shard=True)
    with pytest.raises((TypeError, ValueError, RuntimeError), match="a set cannot be sent"):
        if rank == 0:
            optimizer.state[model[0].weight]["seen"] = set()
            optimizer.consolidate_state_dict()
        else:
            hvd.join()
    hvd.join()


def test_scalars_of_numpy_and_dtypes_are_plain_values():
    parcel = Parcel()
    packed = parcel.pack([numpy.bool_(True), numpy.array(0.5), torch.bfloat16])
    assert parcel.unpack(json.loads(json.dumps(packed)), "cpu") == [True, 0.5, torch.bfloat16]
