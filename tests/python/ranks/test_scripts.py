"""What real training scripts do with an optimizer. Each must equal one process, with no warning."""

import contextlib
import copy
import gc
import io
import weakref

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
from torch.optim import SGD, Optimizer, SparseAdam
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ringfuse.torch as hvd

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Using backward", "ignore:Lazy modules"
)


def train(model, optimizer, reference, plain, steps=(0, 1, 2)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, hvd.rank()).backward()
        optimizer.step()
        plain.zero_grad()
        mean_loss(reference, step).backward()
        plain.step()
    assert_like(model, reference)


class Forwarding(Optimizer):
    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def step(self, closure=None):
        return self.inner.step(closure)


class Lookahead:
    def __init__(self, inner):
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.slow = {each: each.detach().clone() for each in inner.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for fast, slow in self.slow.items() if self.steps % 2 == 0 else []:
            fast.copy_(slow.lerp_(fast, 0.5))


@pytest.mark.parametrize("trained", [slice(None), slice(2, None)])
def test_each_stage_makes_an_optimizer_and_only_rank_0_keeps_the_old_one(rank, trained):
    model, reference, kept = network(), network(), []
    for stage in range(3):
        ours, theirs = (net[trained] if stage else net for net in (model, reference))
        optimizer = hvd.DistributedOptimizer(sgd(ours.parameters()), model.named_parameters())
        train(model, optimizer, reference, sgd(theirs.parameters()))
        kept += [optimizer] if rank == 0 else []


def test_each_fold_makes_a_model_and_only_rank_0_keeps_the_old_ones(rank):
    kept = []
    for fold in range(3):
        everything = pair(sgd)
        train(*everything)
        kept += [everything, pair(sgd)] if rank == 0 else []
        if fold == 1:
            hvd.join()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("passes_per_step", [1, 2])
@pytest.mark.parametrize("clips", [False, True])
def test_a_scaler_steps_a_wrapper_and_one_rank_overflows(rank, size, passes_per_step, clips):
    """With 2 passes for each step, the scaler comes in the middle of an accumulation."""
    model, optimizer, reference, plain = pair(sgd, backward_passes_per_step=passes_per_step)
    wrapper, plain_wrapper, scaler = Lookahead(optimizer), Lookahead(plain), scaler_for(model)
    for step in range(5):
        model.zero_grad()
        overflow = torch.inf if (step, rank) == (2, size - 1) else 1
        scaler.scale(loss_of(model, step, rank) * overflow).backward()
        if clips:
            scaler.unscale_(wrapper)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(wrapper)
        scaler.update()
        if step != 2:
            plain.zero_grad()
            mean_loss(reference, step).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.05 if clips else 1e9)
            plain_wrapper.step()
    assert (scaler.get_scale(), wrapper.steps) == (512, 4)
    assert_like(model, reference)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_with_adasum_all_skip_the_step_in_which_one_rank_overflows(rank):
    model, optimizer, _, _ = pair(sgd, op=hvd.Adasum)
    scaler = scaler_for(model)
    for step in range(3):
        optimizer.zero_grad()
        overflow = torch.inf if (step, rank) == (1, 0) else 1
        scaler.scale(loss_of(model, step, rank) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_equal_on_all_ranks(model)


def test_one_rank_alone_may_look_at_the_optimizer_during_an_accumulation(rank):
    model, optimizer, _, _ = pair(sgd, backward_passes_per_step=3)
    loss_of(model, 0, rank).backward()
    if rank == 0:
        with torch.no_grad():
            assert optimizer.param_groups[0]["lr"] == 0.1
            torch.save(optimizer.state_dict(), io.BytesIO())
            assert sum(each.grad.norm() for each in optimizer.param_groups[0]["params"]) > 0
    hvd.barrier()
    optimizer.step()
    assert_equal_on_all_ranks(model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_assigned", [False, True])
def test_a_scaler_with_assigned_gradients_or_unequal_passes(rank, size, is_assigned):
    model = nn.ParameterList([torch.zeros(1)])
    optimizer, scaler = hvd.DistributedOptimizer(SGD(model, lr=1)), scaler_for(model)
    for overflow in (torch.inf if rank == size - 1 else 1, 1):
        optimizer.zero_grad()
        if is_assigned:
            [model[0].grad] = torch.autograd.grad(
                scaler.scale(model[0] * overflow * (1 + rank)), model[0]
            )
        for index in range(0 if is_assigned else 1 + rank):
            scaler.scale(model[0] * (overflow if index == rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), model[0].item()) == (512, pytest.approx(-(size + 1) / 2))


def test_clipping_before_another_rank_has_made_its_last_pass_is_an_error(rank, several):
    model, optimizer, _, _ = pair(sgd)
    with pytest.raises(hvd.HorovodInternalError, match="more backward passes"):
        for index in range(1 + (rank == 0)):
            loss_of(model, index, rank).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1)
        optimizer.step()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_are_written_through_data_are_reduced(rank, size, op):
    weight = nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = hvd.DistributedOptimizer(SGD([weight], lr=1), op=op), torch.zeros(1)
    for _ in range(3):
        weight.grad.data.fill_(rank + 1)
        optimizer.step()
    assert weight.item() == pytest.approx(-3 * (size + 1) / 2 * (size if op == hvd.Sum else 1))


def test_accumulating_a_sparse_gradient_does_not_multiply_its_rows():
    table = nn.Embedding(100, 4, sparse=True)
    optimizer = hvd.DistributedOptimizer(SGD(table.parameters(), lr=1))
    for row in range(6):
        table(torch.tensor(row)).sum().backward()
    optimizer.step()
    assert table.weight.grad._nnz() == 6


def test_a_wrapper_may_derive_from_the_optimizers_class_as_lightnings_does():
    class Deriving:
        def __init__(self, inner):
            self.__class__ = type("Derived", (Deriving, type(inner)), {})
            self.inner = inner

        def step(self):
            self.inner.step()

        def __getattr__(self, name):
            return getattr(self.inner, name)

    model, optimizer, reference, plain = pair(sgd)
    train(model, Deriving(optimizer), reference, plain)


def test_an_optimizer_whose_groups_are_a_property():
    train(*pair(lambda parameters: Forwarding(sgd(parameters))))


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("options", [{}, {"op": hvd.Sum}, {"groups": 1}])
def test_a_layer_in_two_checkpointed_segments_and_outside(
    rank, size, is_reentrant, passes, options
):
    def make():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def loss(net, step, rank, segment):
        values = torch.linspace(-1, step + rank, 3).requires_grad_()
        for _ in range(2):
            values = segment(lambda x: segment(net[0], x).tanh(), values)
        # From the second step on, the shared layer's first gradient comes before the segments run.
        values = net[1](net[0](values)) if step else values
        return (net[2](values) if step == 2 else values).square().mean()

    def segment(function, values):
        return (
            checkpoint(function, values, use_reentrant=is_reentrant)
            if torch.is_grad_enabled()
            else function(values)
        )

    model, reference = make(), make()
    optimizer = hvd.DistributedOptimizer(
        sgd(model.parameters()), backward_passes_per_step=passes, **options
    )
    plain, scale = sgd(reference.parameters()), size if "op" in options else 1
    for step in range(4):
        for _ in range(passes):
            loss(model, step, rank, segment).backward()
            total = sum(loss(reference, step, each, lambda f, x: f(x)) for each in range(size))
            (total * scale / size).backward()
        assert_close(model[0].weight.grad, reference[0].weight.grad)
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
    assert_like(model, reference)


@pytest.mark.parametrize("is_horovods_form", [False, True])
def test_clipping_sees_reduced_gradients_and_each_is_sent_once(rank, is_horovods_form):
    sent = []

    class Counting(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            sent.append(tensor.shape)
            return tensor, None

    model, optimizer, reference, plain = pair(sgd, compression=Counting)
    for step in range(3):
        loss_of(model, step, rank).backward()
        mean_loss(reference, step).backward()
        if is_horovods_form:
            optimizer.synchronize()
        assert_close(
            *(nn.utils.clip_grad_norm_(it.parameters(), 0.05) for it in (model, reference))
        )
        with optimizer.skip_synchronize() if is_horovods_form else torch.enable_grad():
            optimizer.step()
        plain.step()
        model.zero_grad()
        reference.zero_grad()
    assert_like(model, reference)
    assert len(sent) == 3 * 4


def test_gradients_are_sent_while_the_backward_pass_runs(rank, several, sends_at_once):
    events = []

    class Noting(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            events.append("sent")
            return tensor, None

    model, optimizer, reference, plain = pair(sgd, compression=Noting)
    train(model, optimizer, reference, plain)
    events.clear()
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    train(model, optimizer, reference, plain, steps=[3])
    assert events[0] == "sent"


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("make", [SparseAdam, lambda it: Forwarding(SparseAdam(it))])
def test_sparse_adam_gets_the_rows_that_any_rank_has_looked_up(rank, make, sparse_as_dense):
    def loss(table, step, rank):
        # In step 1, row 9 is looked up but has a gradient of zero. SparseAdam moves it all the
        # same.
        return table(torch.tensor([rank, step, step])).sum() + table(torch.tensor(9)).sum() * (
            step != 1
        )

    torch.manual_seed(0)
    model = nn.Embedding(10, 2, sparse=True)
    reference = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(
        make(list(model.parameters())), sparse_as_dense=sparse_as_dense
    )
    plain = make(list(reference.parameters()))
    for step in range(4):
        loss(model, step, rank).backward()
        (sum(loss(reference, step, each) for each in range(hvd.size())) / hvd.size()).backward()
        for each in (optimizer, plain):
            each.step()
            assert model.weight.grad is None or model.weight.grad.is_sparse
            each.zero_grad()
    assert_like(model, reference)


def test_a_batch_norm_with_no_running_statistics_is_local_in_evaluation(rank):
    values = torch.randn(6, 2) + rank
    for _ in range(1 + (rank == 0)):
        ours = hvd.SyncBatchNorm(2, track_running_stats=False).eval()
        assert_close(ours(values), nn.BatchNorm1d(2, track_running_stats=False).eval()(values))


@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_scheduler_may_be_made_before_or_after_wrapping(is_made_first):
    model, reference = network(), network()
    inner, plain = sgd(model.parameters()), sgd(reference.parameters())
    first = torch.optim.lr_scheduler.StepLR(inner, 1) if is_made_first else None
    optimizer = hvd.DistributedOptimizer(inner)
    ours = first or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    theirs = torch.optim.lr_scheduler.StepLR(plain, 1)
    for step in range(3):
        train(model, optimizer, reference, plain, [step])
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        ours.step()
        theirs.step()
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        torch.optim.lr_scheduler.StepLR(pair(sgd)[1], 1).step()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_ranks_may_differ_in_their_number_of_backward_passes(rank, size, op):
    model, optimizer, reference, plain = pair(sgd, op=op)
    for step in range(3):
        for each in range(size):
            for index in range((each + step) % 3):
                (loss_of(reference, index, each) / (1 if op == hvd.Sum else size)).backward()
                if each == rank:
                    loss_of(model, index, rank).backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
    assert_like(model, reference)


def test_ranks_may_reach_different_models_that_have_the_same_names(rank, size):
    pairs = [pair(sgd) for _ in range(2)]
    for step in range(3):
        loss_of(pairs[(rank + step) % 2][0], step, rank).backward()
        for each in range(size):
            (loss_of(pairs[(each + step) % 2][2], step, each) / size).backward()
        for model, optimizer, reference, plain in pairs:
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
            assert_like(model, reference)


def test_only_one_rank_reaches_an_optimizer_that_is_due_while_another_accumulates(rank, size):
    rare, common = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizers = [
        hvd.DistributedOptimizer(SGD([each], lr=1), op=hvd.Sum, backward_passes_per_step=passes)
        for each, passes in [(rare, 1), (common, 2)]
    ]
    (common + (rare if rank == 0 else 0)).backward()
    (common + 0).backward()
    assert (rare.grad, common.grad) == (1, 2 * size)
    for optimizer in optimizers:
        optimizer.step()


def test_a_rank_may_not_reach_the_parameters_of_a_process_set(rank, size, several):
    subset = hvd.add_process_set(range(size - 1)) if size > 2 else None
    shared, expert = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizers = [
        hvd.DistributedOptimizer(SGD([each], lr=1), op=hvd.Sum, process_set=ranks)
        for each, ranks in [
            (shared, hvd.global_process_set),
            (expert, subset or hvd.global_process_set),
        ]
    ]
    for _ in range(2):
        (shared + (expert if rank == 0 else 0)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert (shared, expert) == (-2 * size, 0 if subset and not subset.included() else -2)
    if subset:
        hvd.remove_process_set(subset)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_change_that_differs_between_ranks_is_averaged(rank, size, op):
    weight = nn.Parameter(torch.zeros(5000))
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=1), op=op)
    weight.sum().backward()
    weight.grad[rank] += size
    optimizer.step()
    expected = torch.full((5000,), float(size if op == hvd.Sum else 1))
    expected[:size] += 1
    assert_close(-weight.detach(), expected)


def test_gradients_that_the_script_assigns_are_reduced_at_the_step(rank):
    model, optimizer, reference, plain = pair(sgd)
    for step in range(3):
        for net, loss in [
            (model, loss_of(model, step, rank)),
            (reference, mean_loss(reference, step)),
        ]:
            for each, grad in zip(net.parameters(), torch.autograd.grad(loss, net.parameters())):
                each.grad = grad
        optimizer.step()
        plain.step()
    assert_like(model, reference)


def test_a_backward_pass_of_one_rank_alone_is_an_error_and_not_a_wrong_step(rank, several):
    model, optimizer, reference, plain = pair(sgd)
    if rank == 0:
        loss_of(model, 9, 9).backward()
        model.zero_grad()
    loss_of(model, 0, rank).backward()
    with pytest.raises(hvd.HorovodInternalError, match=r"torch\.autograd\.grad"):
        optimizer.step()
    train(model, optimizer, reference, plain)


def test_after_the_optimizer_is_gone_one_rank_may_use_the_model_alone(rank):
    model, optimizer, reference, plain = pair(sgd)
    train(model, optimizer, reference, plain)
    del optimizer
    if rank == 0:
        loss_of(model, 0, 0).backward()
    hvd.barrier()


def test_a_trained_model_is_freed_with_its_gradients():
    model, optimizer, reference, plain = pair(sgd, groups=2)
    train(model, optimizer, reference, plain)
    watched = [weakref.ref(it) for it in (optimizer, model[0].weight, model[0].weight.grad)]
    del model, optimizer
    gc.collect()
    assert [each() for each in watched] == [None] * 3
    train(*pair(sgd))


def test_an_interrupted_wait_for_a_gradient_is_taken_up_by_the_step(rank, several):
    interrupts = [KeyboardInterrupt] if rank == 0 else []

    class Interrupted(hvd.Compression.none):
        @staticmethod
        def decompress(tensor, _):
            if interrupts:
                raise interrupts.pop()
            return tensor

    model, optimizer, reference, plain = pair(sgd, compression=Interrupted)
    with pytest.raises(KeyboardInterrupt) if rank == 0 else contextlib.nullcontext():
        loss_of(model, 0, rank).backward()
    mean_loss(reference, 0).backward()
    optimizer.step()
    plain.step()
    assert_like(model, reference)


def test_stepping_different_optimizers_is_an_error(rank, several):
    optimizers = [pair(sgd)[1] for _ in range(2)]
    with pytest.raises(hvd.HorovodInternalError, match="different optimizers"):
        optimizers[min(rank, 1)].step()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("failing", ["all", "one"])
def test_a_backward_pass_that_fails_half_way(rank, several, sends_at_once, set_to_none, failing):
    def out_of_memory(_):
        raise MemoryError

    model, optimizer, reference, plain = pair(sgd)
    train(model, optimizer, reference, plain)
    if failing == "all" or rank == 0:
        hidden = model[:2](torch.ones(4))
        hidden.register_hook(out_of_memory)
        with pytest.raises(MemoryError):
            model[2](hidden).backward()
    optimizer.zero_grad(set_to_none)
    if failing == "one":
        with pytest.raises(hvd.HorovodInternalError, match="only some ranks"):
            loss_of(model, 0, rank).backward()
    train(model, optimizer, reference, plain)


def test_a_hook_may_change_a_gradient_or_step_during_the_backward_pass(rank):
    model, reference = network(), network()
    for net, wrap in [(model, hvd.DistributedOptimizer), (reference, lambda it: it)]:
        for each in net[0].parameters():

            def step(parameter, optimizer=wrap(sgd([each]))):  # noqa: B008
                optimizer.step()
                optimizer.zero_grad()

            each.register_post_accumulate_grad_hook(step)
    optimizer, plain = (
        hvd.DistributedOptimizer(sgd(model[2].parameters())),
        sgd(reference[2].parameters()),
    )
    for each in [*model[2].parameters(), *reference[2].parameters()]:
        each.register_post_accumulate_grad_hook(lambda it: it.grad.mul_(3).numel() and None)
    train(model, optimizer, reference, plain)


def test_a_penalty_on_the_gradient_is_differentiated(rank):
    model, optimizer, reference, plain = pair(sgd)
    for step in range(2):
        for net, each, loss in [
            (model, optimizer, loss_of(model, step, rank)),
            (reference, plain, mean_loss(reference, step)),
        ]:
            loss.backward(create_graph=True)
            penalty = sum(parameter.grad.square().sum() for parameter in net.parameters())
            each.zero_grad()
            penalty.backward()
            each.step()
            each.zero_grad()
    assert_like(model, reference)


def test_lazy_parameters_and_a_change_of_type_after_wrapping(rank):
    model = nn.LazyLinear(1)
    optimizer = hvd.DistributedOptimizer(SGD(model.parameters(), lr=1))
    model(torch.ones(2))
    model.double()
    model(torch.full((2,), rank, dtype=torch.float64)).backward()
    assert_close(model.weight.grad, torch.full_like(model.weight, (hvd.size() - 1) / 2))
    optimizer.step()


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("op", [hvd.Average, hvd.ActiveAverage])
def test_the_averages_while_ranks_have_joined(rank, size, op, passes):
    weight, table = (
        nn.Parameter(torch.zeros(1)),
        nn.Embedding.from_pretrained(torch.zeros(1, 1), False, sparse=True),
    )
    optimizer = hvd.DistributedOptimizer(SGD([weight, table.weight], lr=1), op=op)
    for step in range(rank + 1):
        expected = 1 if op == hvd.ActiveAverage else (size - step) / size
        assert_close(hvd.allreduce(torch.ones(1), op=op), torch.full((1,), float(expected)))
        optimizer.zero_grad()
        for _ in range(passes):
            (weight + table(torch.tensor(0))).backward()
        optimizer.step()
        for grad in (weight.grad, table.weight.grad.to_dense()):
            assert grad.item() == pytest.approx(passes * expected)
    hvd.join_and_sync(optimizer)
