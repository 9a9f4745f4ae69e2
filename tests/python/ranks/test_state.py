"""The elastic helpers in a job that is not elastic."""

import pytest
import torch

import ringfuse.torch as hvd


def test_commit_restore_and_sync(rank):
    torch.manual_seed(rank)
    model = torch.nn.Linear(2, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    state = hvd.elastic.TorchState(model, optimizer, seen=[rank], batch=rank)
    state.sync()
    assert (state.seen, state.batch) == ([0], 0)
    assert (hvd.allgather(model.weight) == model.weight).all()
    state.commit()
    state.check_host_updates()
    committed = model.weight.clone()
    for _ in range(2):
        model(torch.ones(2)).backward()
        optimizer.step()
        state.seen.append(1)
        state.restore()
        assert model.weight.equal(committed) and model.weight.grad is None
        assert state.seen == [0] and not optimizer.state


def test_run_syncs_first_and_passes_errors_on(rank):
    state = hvd.elastic.ObjectState(value=rank)
    assert hvd.elastic.run(lambda state, more: state.value + more)(state, more=2) == 2

    @hvd.elastic.run
    def fail(state):
        raise hvd.HorovodInternalError("lost")

    with pytest.raises(hvd.HorovodInternalError, match="lost"):
        fail(state)


@pytest.mark.parametrize("pad", [True, False])
def test_the_sampler_deals_out_what_is_left(size, pad):
    sampler = hvd.elastic.ElasticSampler(range(11), pad=pad)
    first = list(sampler)[:2]
    sampler.record_batch(0, 2)
    sampler.set_epoch(0)
    assert len(sampler) == len(list(sampler))
    dealt = sum(hvd.allgather_object(first + list(sampler)), [])
    assert set(dealt) == set(range(11)) and len(dealt) == 11 + (-11 % size if pad else 0)
    sampler.set_epoch(1)
    assert len(set(sum(hvd.allgather_object(list(sampler)), []))) == 11


def test_an_epoch_that_was_committed_whole_is_not_repeated_after_a_restore():
    sampler = hvd.elastic.ElasticSampler(range(6))
    state = hvd.elastic.ObjectState(sampler=sampler)
    sampler.record_batch(0, len(list(sampler)))
    state.commit()
    state.restore()
    for left in (0, 6):
        sampler.set_epoch(0)
        assert len(list(sampler)) * hvd.size() == left


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_commit_counts_if_its_gradients_are_cleared_and_not_if_they_are_applied(has_closure):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = hvd.elastic.TorchState(model, batches=0)

    def backward():
        model(torch.ones(2)).backward()

    def start_afresh():
        optimizer.zero_grad(set_to_none=False)
        backward()

    for work, batches in [(backward, 0), (start_afresh, 1)]:
        optimizer.step()
        backward()
        state.batches = 1
        state.commit()
        optimizer.step(work if has_closure else work())
        state.restore()
        assert state.batches == batches
    assert not model.weight._backward_hooks


def test_a_subclass_with_its_own_save_keeps_its_last_commit_between_steps():
    class Own(hvd.elastic.TorchState):
        def save(self):
            super().save()
            saved.append(self.batches)

    saved, model = [], torch.nn.Linear(2, 1)
    state = Own(model, torch.optim.SGD(model.parameters(), 0.1), batches=0)
    for state.batches in range(1, 6):
        model(torch.ones(2)).backward()
        if state.batches % 2 == 0:
            state.optimizer.step()
        state.commit()
    state.restore()
    assert saved == [2, 4] and state.batches == 4


def test_a_finished_epoch_that_the_script_has_loaded_is_not_repeated(rank):
    sampler = hvd.elastic.ElasticSampler(range(6))
    if rank == 0:
        sampler.load_state_dict({"epoch": 0, "processed_num": 6})

    @hvd.elastic.run
    def train(state):
        sampler.set_epoch(0)
        return list(sampler)

    assert train(hvd.elastic.ObjectState(sampler=sampler)) == []


def test_a_second_run_starts_a_finished_epoch_again_on_all_ranks():
    sampler = hvd.elastic.ElasticSampler(range(6))

    @hvd.elastic.run
    def train(state):
        sampler.set_epoch(0)
        sampler.record_batch(0, count := len(list(sampler)))
        return count * hvd.size()

    state = hvd.elastic.ObjectState(sampler=sampler)
    assert [train(state), train(state)] == [6, 6]


def test_a_step_that_runs_no_hooks_is_known_by_its_weights():
    class Unhooked(torch.optim.SGD):
        def step(self):
            for each in model.parameters():
                each.data -= each.grad

        step.hooked = True

    model = torch.nn.Linear(2, 1)
    state = hvd.elastic.TorchState(model, Unhooked(model.parameters(), 1), batches=0)
    for state.batches in range(1, 6):
        model(torch.ones(2)).backward()
        if state.batches % 3 == 0:
            state.optimizer.step()
        state.commit()
        if state.batches % 3 == 0:
            state.optimizer.zero_grad()
    state.optimizer.step()
    state.optimizer.zero_grad()
    state.restore()
    assert state.batches == 3
