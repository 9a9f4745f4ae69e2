"""Local SGD against one process that plays all ranks, with PyTorch's own SGD as the outer one."""

import copy
import math
from pathlib import Path

import pytest
import torch
from models import assert_like, loss_of, network, sgd
from torch.optim import SGD
from torch.testing import assert_close

import ringfuse.torch as hvd


def local_step(model, optimizer, step, rank):
    optimizer.zero_grad()
    loss_of(model, step, rank).backward()
    optimizer.step()


class Reference:
    def __init__(self, period, rate, momentum):
        self.model, self.period = network(), period
        self.outer = SGD(self.model.parameters(), rate, momentum, nesterov=momentum > 0)
        self.replicas = [network() for _ in range(hvd.size())]
        self.inner = [sgd(replica.parameters()) for replica in self.replicas]

    def epoch(self, batches):
        for first in range(0, max(batches), self.period):
            active = [rank for rank, count in enumerate(batches) if count > first]
            for rank in active:
                self.replicas[rank].load_state_dict(self.model.state_dict())
                for step in range(first, min(first + self.period, batches[rank])):
                    local_step(self.replicas[rank], self.inner[rank], step, rank)
            for name, weight in self.model.named_parameters():
                moved = [self.replicas[rank].get_parameter(name) for rank in active]
                weight.grad = (weight - sum(moved) / len(moved)).detach()
            self.outer.step()


@pytest.mark.parametrize("outer", [(1.0, 0.0), (0.7, 0.9)])
@pytest.mark.parametrize("batches", [[6, 6, 6], [2, 7, 4], [4, 3, 0], [0, 5, 1], [7, 6, 1]])
def test_epochs_equal_the_reference_while_the_loop_reduces_its_loss(rank, size, batches, outer):
    model, reference = network(), Reference(3, *outer)
    optimizer = hvd.LocalSGD(
        sgd(model.parameters()), 3, outer_rate=outer[0], outer_momentum=outer[1]
    )
    assert isinstance(optimizer, SGD)
    for epoch in range(3):
        counts = (batches[epoch:] + batches[:epoch])[:size]
        for step in range(counts[rank]):
            local_step(model, optimizer, step, rank)
            hvd.allreduce(torch.ones(1))
        hvd.join_and_sync(model, optimizer)
        reference.epoch(counts)
        assert_like(model, reference.model)
        assert_close(optimizer.state_dict()["state"], reference.inner[rank].state_dict()["state"])


def test_a_state_from_the_middle_of_a_period_resumes_bit_for_bit(rank):
    def make():
        model = network()
        options = {"outer_momentum": 0.9, "compression": hvd.Compression.bf16}
        return model, hvd.LocalSGD(sgd(model.parameters()), 2, **options)

    first, second = make(), make()
    for step in range(3):
        local_step(*first, step, rank)
    for saved, loaded in zip(first, second):
        loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    sgd(network().parameters()).load_state_dict(copy.deepcopy(first[1].state_dict()))
    for both in (first, second):
        for step in range(3, 6):
            local_step(*both, step, rank)
    assert_like(second[0], first[0], rtol=0, atol=0)


def test_one_ranks_state_from_the_middle_of_a_period_is_not_given_to_another(rank, several):
    model = network()
    optimizer = hvd.LocalSGD(sgd(model.parameters()), 2)
    local_step(model, optimizer, 0, rank)
    with pytest.raises(hvd.HorovodInternalError, match="Call join_and_sync first"):
        hvd.broadcast_optimizer_state(optimizer, 0)
    another = hvd.allgather_object(optimizer.state_dict())[rank - 1]
    with pytest.raises(hvd.HorovodInternalError, match="has only the steps of rank"):
        optimizer.load_state_dict(another)
    hvd.join_and_sync(model, optimizer)
    hvd.broadcast_optimizer_state(optimizer, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_each_type_ends_in_the_weights_that_the_rust_toolkit_gets(rank, size, dtype):
    lines = (Path(__file__).parents[2] / "training/local_sgd_cases.txt").read_text().splitlines()
    cases = [line.split("|")[1:] for line in lines if line.startswith(f"{dtype} ")]
    cases = [(batches.split(), end.split()) for batches, end in cases]
    cases = [(batches, end) for batches, end in cases if len(batches) == size]
    assert cases
    for batches, expected in cases:
        index = torch.arange(len(expected))
        model = torch.nn.ParameterList([(index / 4).to(getattr(torch, dtype))])
        optimizer = hvd.LocalSGD(SGD(model, lr=1), 2, outer_rate=0.7, outer_momentum=0.9)
        for step in range(int(batches[rank])):
            model[0].grad = ((7 * index + 3 * step + 5 * rank) % 11 / 256).to(model[0])
            optimizer.step()
        hvd.join_and_sync(model, optimizer)
        assert model[0].tolist() == [float(weight) for weight in expected]


def test_a_state_with_a_momentum_in_16_bits_loads_and_goes_on_in_f32():
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = hvd.LocalSGD(SGD([weight], lr=1), 2, outer_momentum=0.5)
    start, velocity = ([torch.full_like(weight, value)] for value in (2**-10, 2))
    outer = {"local_steps": 1, "outer_steps": 3, "start": start, "velocity": velocity}
    optimizer.load_state_dict({**optimizer.state_dict(), "ringfuse.local_sgd": outer})
    optimizer.step()
    saved = optimizer.state_dict()["ringfuse.local_sgd"]
    assert (saved["local_steps"], saved["outer_steps"], saved["start"]) == (0, 4, [])
    assert saved["velocity"][0].item() == 1 + 2**-10


def test_the_rate_follows_a_scheduler_that_is_synced(rank):
    model = network()
    optimizer = hvd.LocalSGD(sgd(model.parameters()), 4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(5 + rank):
        local_step(model, optimizer, step, rank)
        scheduler.step()
    hvd.join_and_sync(model, optimizer, scheduler)
    assert optimizer.param_groups[0]["lr"] == 0.1 * 0.5**scheduler.last_epoch


def test_bad_arguments():
    for period, options in [
        (0, {}),
        (1.5, {}),
        (2, {"outer_rate": math.nan}),
        (2, {"outer_momentum": 1}),
    ]:
        with pytest.raises(ValueError):
            hvd.LocalSGD(sgd(network().parameters()), period, **options)
    twins = [hvd.LocalSGD(sgd(network().parameters()), 2) for _ in range(2)]
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedOptimizer(twins[0])
    with pytest.raises(ValueError, match="a name"):
        hvd.join_and_sync(*twins)


def test_the_outer_momentum_leaves_a_frozen_parameter_alone():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.LocalSGD(torch.optim.SGD([weight], lr=1), period=1, outer_momentum=0.9)
    weight.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    frozen = weight.requires_grad_(False).clone()
    optimizer.step()
    assert weight == frozen != 0


def test_syncing_a_model_without_its_open_period_is_an_error(several):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = hvd.LocalSGD(torch.optim.SGD(model.parameters(), lr=1), period=2)
    optimizer.step()
    with pytest.raises(ValueError, match="Pass that optimizer too"):
        hvd.join_and_sync(model)
    hvd.join_and_sync(model, optimizer)
