"""Ranks never go on training different models. They get an error that names the difference."""

import contextlib
import copy
import pickle
import weakref

import pytest
import torch
from models import assert_equal_on_all_ranks, assert_like, loss_of, mean_loss, network, pair, sgd
from torch import nn
from torch.optim import SGD, Adam

import ringfuse.torch as hvd
from ringfuse.torch._optim.checksum import column_sums, words_of

pytestmark = pytest.mark.usefixtures("several")

WRAPPERS = {
    "plain": hvd.DistributedOptimizer,
    "sharded": lambda *given: hvd.DistributedOptimizer(*given, shard=True),
    "adasum": lambda *given: hvd.DistributedOptimizer(*given, op=hvd.Adasum),
}


def steps(model, optimizer, count):
    for step in range(count):
        optimizer.zero_grad()
        loss_of(model, step, hvd.rank()).backward()
        optimizer.step()


def next_step(model, optimizer):
    """The checksum of weights on a GPU is judged one step later."""
    steps(model, optimizer, 2 if model[0].weight.is_cuda else 1)


def difference(pattern):
    return pytest.raises(hvd.HorovodInternalError, match=pattern)


def others():
    return "rank 0" if hvd.size() == 2 else f"ranks 0-{hvd.size() - 2}"


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_forgotten_broadcast_fails_the_first_step_and_a_broadcast_mends_it(rank, kind):
    model = network(seed=rank)
    optimizer = WRAPPERS[kind](sgd(model.parameters()), model.named_parameters())
    with difference(r'"0\.bias" has one value on rank 0.* 3 more .*hvd\.broadcast_parameters'):
        next_step(model, optimizer)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    steps(model, optimizer, 3)
    assert_equal_on_all_ranks(model)


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("flipped", [0, 119])
def test_one_flipped_bit_is_found_within_100_steps(rank, size, kind, flipped):
    model = network()
    model[0].idle = nn.ParameterList(torch.ones(3, dtype=torch.bfloat16) for _ in range(120))
    model[0].idle.requires_grad_(False)
    optimizer = WRAPPERS[kind](SGD(model.parameters(), 0.01), model.named_parameters())
    steps(model, optimizer, 4)
    model[0].idle[flipped].data.view(torch.int16)[2] ^= int(rank == size - 1)
    ranks = f"one value on {others()}, and another on rank {size - 1}. No other"
    with difference(f'"0.idle.{flipped}" has {ranks}'):
        steps(model, optimizer, 100)


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("option", [{"lr": 0.5}, {"betas": (0.9, 0.5)}, {"maximize": True}])
def test_a_setting_that_differs_fails_that_very_step(rank, size, kind, option):
    model = network()
    groups = [{"params": layer.parameters()} for layer in model[::2]]
    optimizer = WRAPPERS[kind](Adam(groups))
    steps(model, optimizer, 3)
    before, [(key, value)] = copy.deepcopy(model), option.items()
    optimizer.param_groups[1].update(option if rank == size - 1 else {})
    with difference(rf"param_groups\[1\]\['{key}'\] is") as caught:
        steps(model, optimizer, 1)
    assert f"on {others()}, and {value} on rank {size - 1}" in str(caught.value)
    assert_like(model, before)


def test_another_class_of_optimizer_is_named(rank):
    model = network()
    optimizer = hvd.DistributedOptimizer((Adam if rank else SGD)(model.parameters(), 0.1))
    with difference("class is SGD on rank 0, and Adam on"):
        steps(model, optimizer, 1)


def test_equal_numbers_of_other_types_and_a_scripts_own_keys_are_no_difference(rank):
    model, optimizer, _, _ = pair(sgd)
    rate = torch.tensor(0.125, device="cpu") if rank else 0.125
    optimizer.param_groups[0].update(lr=rate, dampening=0.0 if rank else 0, owner=rank)
    steps(model, optimizer, 3)
    assert_equal_on_all_ranks(model)


def test_the_step_after_a_plain_join_fails(rank):
    model, optimizer, _, _ = pair(sgd)
    steps(model, optimizer, 10 + rank)
    hvd.join()
    with difference("weights differ.*join_and_sync"):
        next_step(model, optimizer)


@pytest.mark.parametrize("is_same", [False, True])
def test_weights_that_only_rank_0_loads_are_compared_at_the_next_step(rank, is_same):
    model, optimizer, _, _ = pair(sgd)
    steps(model, optimizer, 10)
    if rank == 0:
        model.load_state_dict((model if is_same else network(1)).state_dict())
    with contextlib.nullcontext() if is_same else difference("weights differ"):
        next_step(model, optimizer)


def test_a_sharded_step_never_mixes_weights_that_only_rank_0_has_changed(rank):
    model, optimizer, _, _ = pair(sgd, shard=True)
    for _ in range(2):
        steps(model, optimizer, 3)
        if rank == 0:
            model[0].reset_parameters()
        with difference("weights differ"):
            steps(model, optimizer, 1)
        hvd.broadcast_parameters(model.state_dict(), 0)


def test_a_compressor_that_gives_each_rank_another_result_is_an_error(rank):
    class Skewed(hvd.Compression.none):
        decompress = staticmethod(lambda tensor, _: tensor + rank)

    with difference("A compressor must give all ranks the same"):
        steps(*pair(sgd, compression=Skewed)[:2], 1)


def test_a_step_that_has_failed_on_some_ranks_leaves_them_at_the_same_point(rank):
    model, optimizer, _, _ = pair(sgd, op=hvd.Adasum)
    if rank == 0:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
    hvd.join()
    steps(model, optimizer, 2)
    assert_equal_on_all_ranks(model)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs a scaler for the CPU")
def test_a_rank_may_synchronize_before_its_scaler_has_ever_been_used(rank):
    model, optimizer, _, _ = pair(sgd)
    scaler = torch.amp.GradScaler(model[0].weight.device.type)
    for count in (2 * (rank == 0), 2):
        for step in range(count):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, rank)).backward()
            optimizer.synchronize()
            scaler.step(optimizer), scaler.update()
        hvd.join_and_sync(model, optimizer, scaler)
    assert_equal_on_all_ranks(model)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs a scaler for the CPU")
def test_a_scaler_that_is_left_out_of_the_sync_fails_the_next_epoch(rank):
    model, optimizer, _, _ = pair(sgd)
    scaler = torch.amp.GradScaler(model[0].weight.device.type, 4.0, growth_interval=2)

    def epoch(count):
        for step in range(count):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, rank)).backward()
            scaler.step(optimizer), scaler.update()

    epoch(3 if rank else 1)
    hvd.join_and_sync(model, optimizer)
    with difference('"the state of the GradScaler" has'):
        epoch(2 if model[0].weight.is_cuda else 1)


def test_a_new_group_is_compared_at_its_first_step(rank):
    model, optimizer, _, _ = pair(sgd)
    steps(model, optimizer, 10)
    optimizer.add_param_group({"params": [nn.Parameter(torch.full((2,), float(rank)))]})
    with difference('"parameter 4" has'):
        next_step(model, optimizer)


def test_skipping_the_synchronization_does_not_skip_the_verification(rank):
    model, optimizer, _, _ = pair(sgd, backward_passes_per_step=2)
    with difference("weights differ"), optimizer.skip_synchronize():
        steps(model, optimizer, 3)


def test_unverified_ranks_may_differ(rank):
    model = network(seed=rank)
    steps(model, hvd.DistributedOptimizer(sgd(model.parameters()), verify=False), 3)
    assert len(set(hvd.allgather(model[2].bias.detach()).tolist())) == hvd.size()


def test_noise_through_data_is_averaged_in_every_step(rank, size):
    model, optimizer, reference, plain = pair(sgd)
    for step in range(3):
        optimizer.zero_grad(), plain.zero_grad()
        loss_of(model, step, rank).backward()
        mean_loss(reference, step).backward()
        model[0].weight.grad.data.add_(rank)
        reference[0].weight.grad.add_((size - 1) / 2)
        optimizer.step(), plain.step()
    assert_like(model, reference)


def test_noise_through_data_that_starts_late_is_an_error(rank):
    model, optimizer, _, _ = pair(sgd)
    steps(model, optimizer, 10)
    with difference(r"not \.grad\.data"):
        for step in range(100):
            optimizer.zero_grad()
            loss_of(model, step, rank).backward()
            model[0].weight.grad.data.add_(rank * (step == 0))
            optimizer.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_steps_only_once_it_is_wrapped_again(rank, duplicate):
    model, optimizer, reference, _ = pair(sgd)
    for _ in range(2):
        model, optimizer = duplicate((model, optimizer))
        assert type(optimizer) is SGD
        with difference("Wrap it again"):
            steps(model, optimizer, 1)
    assert_like(model, reference)
    steps(model, hvd.DistributedOptimizer(optimizer), 2)
    assert_equal_on_all_ranks(model)


def test_pickles_go_on_naming_the_function_that_earlier_ones_name():
    assert b"ringfuse.torch._optim.unwrapped\nrestore_copy" in pickle.dumps(pair(sgd)[1], 2)


def test_a_dropped_copy_is_freed_at_once():
    dropped = weakref.ref(copy.deepcopy(pair(sgd)[1]))
    assert dropped() is None


def test_a_shallow_copy_leaves_the_original_alone():
    model, optimizer, _, _ = pair(sgd)
    steps(model, optimizer, 1)
    with pytest.raises(RuntimeError, match="Wrap it again"):
        copy.copy(optimizer).step()
    steps(model, optimizer, 1)
    assert_equal_on_all_ranks(model)


@pytest.mark.parametrize("kind", ["dropped", "adasum", "local"])
def test_stepping_the_wrapped_optimizer_by_mistake_is_an_error(kind):
    plain = sgd((model := network()).parameters())
    if kind == "dropped":
        hvd.DistributedOptimizer(plain)
    else:
        _kept = hvd.LocalSGD(plain, 2) if kind == "local" else WRAPPERS[kind](plain)
    with pytest.raises(RuntimeError, match="Step the one that"):
        steps(model, plain, 1)


def test_the_wrapped_optimizer_steps_on_reduced_gradients_while_its_wrapper_lives():
    plain = sgd((model := network()).parameters())
    _kept = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    steps(model, plain, 3)
    assert_equal_on_all_ranks(model)


def test_local_sgd_compares_the_weights_at_the_end_of_a_period(rank):
    model = network(seed=rank)
    optimizer = hvd.LocalSGD(sgd(model.parameters()), period=3)
    steps(model, optimizer, 2)
    with difference("weights differ"):
        steps(model, optimizer, 4 if model[0].weight.is_cuda else 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
def test_the_checksum_for_gpus_sees_each_bit_and_the_place_of_a_value(dtype):
    tensors = [torch.zeros(length, dtype=dtype) for length in (0, 5, 20_000, 40_001)]

    def sums():
        return tuple(column_sums([it for each in tensors for it in words_of(each)]).tolist())

    seen = {sums()}
    for tensor, place in [(1, 0), (1, 8), (2, 0), (2, 4), (2, -1), (3, 16), (3, -1)]:
        tensors[tensor].view(torch.int8)[place] ^= 1
        seen.add(sums())
        tensors[tensor].view(torch.int8)[place] ^= 1
    assert len(seen) == 8
