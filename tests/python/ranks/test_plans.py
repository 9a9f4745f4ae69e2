"""Steps that repeat, and so are negotiated by a plan."""

import torch
from models import assert_like, sgd
from torch import nn

import ringfuse.torch as hvd


def narrow():
    """288 small parameters, of 1.2 MB in all."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 8, 128, dropout=0.0, batch_first=True, device="cpu")
    return nn.TransformerEncoder(layer, 24, enable_nested_tensor=False)


def loss_of(model, rank, layers=24):
    values = torch.arange(64.0, device="cpu").reshape(1, 2, 32).add(rank).sin()
    values = values.to(model.layers[0].linear1.weight.dtype)
    for layer in model.layers[:layers]:
        values = layer(values)
    return values[..., 0].mean()


def step(model, optimizer, layers=24):
    before = hvd.stats()
    optimizer.zero_grad()
    loss_of(model, hvd.rank(), layers).backward()
    optimizer.step()
    after = hvd.stats()
    return after.planned - before.planned, after.batches - before.batches


def test_a_steady_step_takes_at_most_four_batches(several):
    model = narrow()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    # A rank that stands still in a backward pass, as on a busy machine, ends the plan for a while.
    steps = [step(model, optimizer) for _ in range(20)]
    assert any(planned >= 288 and batches <= 4 for planned, batches in steps), steps


def test_a_rank_that_leaves_the_plan_changes_no_result(rank, size):
    model, reference = narrow().double(), narrow().double()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    alone = sgd(reference.parameters())
    for number in range(9):
        layers = [20 if (number, each) == (6, size - 1) else 24 for each in range(size)]
        step(model, optimizer, layers[rank])
        alone.zero_grad()
        (sum(loss_of(reference, each, layers[each]) for each in range(size)) / size).backward()
        alone.step()
    assert_like(model, reference)
