"""Our hooks in autograd: shared memory, changes that come too early, and compiled autograd."""

import weakref

import pytest
import torch
from models import assert_like, compiled_autograd, loss_of, mean_loss, pair, sgd
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ringfuse.torch as hvd
from ringfuse.torch._optim.backward import hook_of


def test_a_buffer_that_autograd_still_reads_is_not_reduced(rank, size, sends_at_once):
    position, between, table = (nn.Parameter(torch.zeros(3)) for _ in range(3))
    optimizer = hvd.DistributedOptimizer(SGD([position, between, table], lr=0))
    # The gradient of `position` is sent when that of `between` comes. By the end of a later
    # call it has been reduced, and only then does autograd go on to `table`.
    between.register_post_accumulate_grad_hook(lambda _: hvd.barrier())
    for _ in range(3):
        optimizer.zero_grad()
        total = (table * (rank + 1))[None] + (between * 1)[None] + position[None]
        (total * (rank + 1)).sum().backward()
        optimizer.step()
        squares = sum(each**2 for each in range(1, size + 1))
        assert_close(table.grad, torch.full((3,), squares / size))


def test_a_hook_changes_a_gradient_of_two_passes_before_it_is_sent(rank, size, sends_at_once):
    first, twice, last = (nn.Parameter(torch.ones(3)) for _ in range(3))
    optimizer = hvd.DistributedOptimizer(SGD([first, twice, last], lr=0))

    def clamp(parameter):
        # By the end of this call, all that was sent before it has been reduced.
        hvd.barrier()
        parameter.grad.clamp_(max=2)

    twice.register_post_accumulate_grad_hook(clamp)
    for _ in range(3):
        optimizer.zero_grad()
        values = checkpoint(lambda it: it * twice, first * twice, use_reentrant=True)
        (values * last * 3 * rank).sum().backward()
        optimizer.step()
        assert_close(twice.grad, torch.full((3,), 2 * (size - 1) / size))


def test_a_tensor_that_the_script_gives_to_backward_keeps_its_values(rank):
    weight, given = nn.Parameter(torch.zeros(3)), torch.full((1, 3), float(rank))
    _kept = hvd.DistributedOptimizer(SGD([weight], lr=1))
    weight[None].backward(given)
    assert given.tolist() == [[rank] * 3]
    assert_close(weight.grad, torch.full((3,), (hvd.size() - 1) / 2))


def test_one_tensor_that_is_assigned_to_two_gradients_is_summed_once(size):
    weights = [nn.Parameter(torch.zeros(3)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(SGD(weights, lr=1), op=hvd.Sum)
    weights[0].grad = weights[1].grad = torch.ones(3)
    optimizer.step()
    assert [each.tolist() for each in weights] == [[-size] * 3] * 2


@pytest.mark.parametrize("set_to_none", [True, False])
def test_ordinary_gradients_are_reduced_without_a_copy(rank, several, set_to_none):
    sent = set()

    class Noting(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            sent.add(tensor.data_ptr())
            return tensor, None

    model, made = pair(sgd)[2], set()
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(lambda it: made.add(it.grad.data_ptr()))
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), compression=Noting)
    for step in range(3):
        optimizer.zero_grad(set_to_none)
        loss_of(model, step, rank).backward()
        optimizer.step()
        assert sent == made


@pytest.mark.parametrize("more_passes", [0, 2])
@pytest.mark.parametrize("on_all", [True, False])
def test_clipping_local_gradients_is_an_error_on_all_ranks(rank, several, more_passes, on_all):
    model, optimizer, reference, _ = pair(sgd, backward_passes_per_step=3)
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 has changed.*synchronize\(\)"):
        loss_of(model, 0, rank).backward()
        torch.autograd.grad(loss_of(model, 0, rank), model.parameters())
        if on_all or rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        for step in range(more_passes):
            loss_of(model, step, rank).backward()
        optimizer.step()
    assert_like(model, reference)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_model_may_drop_a_short_accumulation(rank, set_to_none):
    model, optimizer, reference, plain = pair(sgd, backward_passes_per_step=3)
    loss_of(model, 9, rank).backward()
    model.zero_grad(set_to_none)
    loss_of(model, 0, rank).backward()
    mean_loss(reference, 0).backward()
    optimizer.step(), plain.step()
    assert_like(model, reference)


def test_two_optimizers_may_keep_their_local_gradients_in_one_buffer(rank, size):
    weights, flat = [nn.Parameter(torch.zeros(1)) for _ in range(2)], torch.zeros(2)
    weights[0].grad, weights[1].grad = flat.split(1)
    optimizers = [
        hvd.DistributedOptimizer(SGD([each], lr=1), backward_passes_per_step=2) for each in weights
    ]
    (sum(weights) * rank).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert weights == [-(size - 1) / 2] * 2


def test_a_parameter_that_is_put_into_a_group_is_reduced_by_its_first_backward_pass(rank, size):
    old, new = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(SGD([old], lr=1))
    optimizer.param_groups[0]["params"].append(new)
    (old + new * rank).backward()
    assert new.grad == (size - 1) / 2


def test_a_parameters_hook_is_freed_with_it_and_needs_no_collection():
    weight = nn.Parameter(torch.zeros(1))
    hook_of(weight)
    [after] = weight._post_accumulate_grad_hooks.values()
    watched = weakref.ref(after)
    del weight, after
    assert watched() is None


needs_compiled_autograd = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="compiled autograd cannot call these hooks"
)


@needs_compiled_autograd
@pytest.mark.parametrize("passes", [1, 2])
def test_compiled_autograd_returns_reduced_gradients(rank, passes):
    model, optimizer, reference, plain = pair(sgd, backward_passes_per_step=passes)
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    for step in range(3):
        optimizer.zero_grad(), plain.zero_grad()
        for _ in range(passes):
            loss = loss_of(model, step, rank)
            with compiled_autograd(torch.compile(backend="aot_eager")):
                loss.backward()
            mean_loss(reference, step).backward()
        assert_close(*(nn.utils.clip_grad_norm_(it.parameters(), 0.1) for it in (model, reference)))
        optimizer.step(), plain.step()
    assert_like(model, reference)


@needs_compiled_autograd
def test_compiled_autograd_with_a_function_that_gives_no_gradient(rank, size):
    class OnlyFirst(torch.autograd.Function):
        forward = staticmethod(lambda _, first, second: first + second)
        backward = staticmethod(lambda _, grad: (grad * 1, None))

    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    _kept = hvd.DistributedOptimizer(SGD(weights, lr=1))
    loss = OnlyFirst.apply(*weights).sum() * rank
    with compiled_autograd():
        loss.backward()
    assert weights[0].grad == (size - 1) / 2


@needs_compiled_autograd
def test_compiled_autograd_refuses_a_hook_that_would_come_after_the_reduction():
    weight = nn.Parameter(torch.zeros(1))
    _kept = hvd.DistributedOptimizer(SGD([weight], lr=1))
    weight.register_post_accumulate_grad_hook(lambda _: None)
    loss = weight.sum()
    with pytest.raises(RuntimeError, match="must be registered before"), compiled_autograd():
        loss.backward()
