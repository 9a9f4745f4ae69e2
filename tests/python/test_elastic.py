"""`ringfuse.torch.elastic` under `ringfuse run`. The nested functions are the ranks' programs."""

import os
import re
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from launching import run

import ringfuse.torch as hvd


def test_a_sharded_optimizer_loses_no_state_with_a_rank():
    def ranks():
        hvd.init()
        ours, alone = (torch.nn.Linear(5, 3) for _ in range(2))
        alone.load_state_dict(hvd.broadcast_object(ours.state_dict()))
        ours.load_state_dict(alone.state_dict())
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(ours.parameters(), 0.1), shard=True)

        def step(model, optimizer, index):
            optimizer.zero_grad()
            model(torch.arange(5.0).add(index).sin()).square().sum().backward()
            optimizer.step()

        @hvd.elastic.run
        def train(state):
            while state.steps < 8:
                step(ours, optimizer, state.steps)
                state.steps += 1
                if state.steps == 5 and hvd.rank() == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                if state.steps % 2 == 0:
                    state.commit()

        train(hvd.elastic.TorchState(ours, optimizer, steps=0))
        plain = torch.optim.Adam(alone.parameters(), 0.1)
        for index in range(8):
            step(alone, plain, index)
        torch.testing.assert_close(ours.state_dict(), alone.state_dict())
        print(f"equal on {hvd.size()} ranks")

    assert run(3, ranks, "--min-np 2").count("equal on 2 ranks") == 2


def test_a_replaced_rank_0_takes_the_survivors_state_and_no_sample_is_lost_or_repeated():
    def ranks():
        pair = hvd.ProcessSet([0, 1])
        hvd.init(process_sets=[pair])
        torch.manual_seed(os.getpid())
        model = torch.nn.Linear(1, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
        sampler = hvd.elastic.ElasticSampler(range(100), pad=False)
        state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, seen=[], sizes=[])
        state.register_reset_callbacks([lambda: print(f"reset to {hvd.size()}")])
        old_sets = []

        @hvd.elastic.run
        def train(state):
            state.sizes.append(hvd.size())
            for old in old_sets:
                with pytest.raises(ValueError, match="earlier generation"):
                    hvd.barrier(old)
            old_sets.append(hvd.add_process_set([0]))
            if pair.included():
                hvd.barrier(pair)
            for index, batch in enumerate(
                torch.utils.data.DataLoader(range(100), 4, sampler=sampler)
            ):
                while len(state.seen) >= 60 and hvd.size() < 4:
                    state.check_host_updates()
                    time.sleep(0.01)
                model(batch[:, None].float()).mean().backward()
                if len(state.seen) == 32 and state.sizes == [4] and hvd.rank() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                optimizer.zero_grad()
                state.seen += hvd.allgather(batch).tolist()
                sampler.record_batch(index, 4)
                state.commit()
            hvd.join_and_sync(model, optimizer)
            return "trained"

        assert train(state) == "trained"
        assert sorted(max(hvd.allgather_object(state.seen), key=len)) == list(range(100))
        print("sizes", state.sizes, model.weight.item(), optimizer.state[model.bias]["step"])

    output = run(4, ranks, "--min-np 3 --max-restarts 1")
    ends = re.findall(r"sizes \[4, 3, 4\].*", output)
    assert len(ends) == 4 and len(set(ends)) == 1, output
    assert output.count("reset to 3") == 3 and "the job goes on as generation" in output


def test_an_error_that_the_program_raises_rolls_back_but_a_mismatch_ends_the_job():
    def ranks():
        hvd.init()
        attempts = []

        @hvd.elastic.run
        def train(state):
            attempts.append(state.step)
            if len(attempts) == 1:
                state.step = 1
                state.commit()
                state.step = 2
                if hvd.rank() == 1:
                    raise hvd.HorovodInternalError
                hvd.barrier()
            print(f"attempts {attempts}")
            hvd.allreduce(torch.ones(hvd.rank() + 1))

        train(hvd.elastic.ObjectState(step=0))

    output = run(2, ranks, "--min-ranks 1", status=1)
    assert re.findall(r"attempts \[.*", output) == ["attempts [0, 1]"] * 2
    assert "but rank 1 sent" in output


def test_below_the_minimum_the_job_says_how_many_it_has_and_needs():
    def ranks():
        hvd.init()

        @hvd.elastic.run
        def train(state):
            hvd.barrier()
            if hvd.rank() == 1:
                os._exit(1)
            hvd.barrier()

        train(hvd.elastic.ObjectState())

    output = run(2, ranks, "--min-ranks 2", status=1, RINGFUSE_START_TIMEOUT="8s")
    assert "has 1 rank and needs 2" in output


def test_a_refused_argument_is_not_retried():
    def ranks():
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print("an attempt")
            hvd.allgather(torch.ones(()))

        with pytest.raises(hvd.HorovodInternalError, match="scalar"):
            train(hvd.elastic.ObjectState())

    assert run(1, ranks, "--min-ranks 1").count("an attempt") == 1


@pytest.mark.parametrize(("fault", "attempts"), [("removed set", 2), ("raised", 10)])
def test_an_error_that_comes_back_in_every_attempt_is_not_retried_for_ever(fault, attempts):
    def ranks():
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print(f"an attempt of rank {hvd.rank()}")
            if os.environ["FAULT"] == "raised":
                raise hvd.HorovodInternalError("again")
            state.commit()
            pair = hvd.add_process_set([0, 1])
            if hvd.rank() == 0:
                handle = hvd.allreduce_async(torch.ones(1), process_set=pair)
            hvd.remove_process_set(pair)
            if hvd.rank() == 0:
                hvd.synchronize(handle)

        train(hvd.elastic.ObjectState())

    # When rank 0 gives up, any other ranks are below the minimum and wait out the start timeout.
    size = 3 if fault == "removed set" else 1
    options = f"--min-ranks {size}"
    output = run(size, ranks, options, status=1, FAULT=fault, RINGFUSE_START_TIMEOUT="30s")
    assert output.count("an attempt of rank 0") == attempts, output


def test_values_that_differ_are_named_but_those_that_differ_by_design_are_committed():
    def ranks():
        import collections

        hvd.init()
        rank, words = hvd.rank(), [f"word {index}" for index in range(50)]

        def commit(state, **values):
            hvd.elastic.run(lambda it: (vars(it).update(values), it.commit()))(state)

        for value, path in [
            (rank // 2 + 0.5, "x"),
            ({"a": 1, "b": torch.tensor([0, rank // 2])}, "x['b']"),
            ([collections.deque([{rank // 2}])], "x"),
            (torch.tensor([[1, 2], [3, rank // 2]]).numpy().T, "x"),
        ]:
            state = hvd.elastic.ObjectState(x=None)
            with pytest.raises(hvd.HorovodInternalError) as error:
                commit(state, x=value)
            assert f"state.{path} differs between ranks [0, 1] and ranks [2]" in str(error.value)
            state.restore()
            assert state.x is None
        # Each process has a hash seed of its own.
        circle = [set(words), dict.fromkeys(set(words)), float("nan"), [0, 0.0, -0.0][rank], len]
        circle.append(circle)
        commit(hvd.elastic.ObjectState(x=None), x=circle)

        for name, own in {"dataset": range(9 + rank), "seed": rank, "shuffle": not rank}.items():
            sampler = hvd.elastic.ElasticSampler(**{"dataset": range(9), name: own})
            with pytest.raises(hvd.HorovodInternalError, match=f"state.sampler.{name} differs"):
                hvd.elastic.run(lambda _: None)(hvd.elastic.ObjectState(sampler=sampler))
        sampler = hvd.elastic.ElasticSampler(range(9))
        with pytest.raises(hvd.HorovodInternalError, match="processed_num'] differs"):
            state = hvd.elastic.ObjectState(sampler=sampler)
            hvd.elastic.run(lambda it: (sampler.record_batch(0, rank), it.commit()))(state)

        @hvd.elastic.run
        def train(state):
            state.model(torch.randn(4, 2)).square().sum().backward()
            state.optimizer.step()
            state.best = {key: it.clone() for key, it in state.model.state_dict().items()}
            if state.scaler:
                state.scaler.load_state_dict({**state.scaler.state_dict(), "scale": 2.0**rank})
            state.commit()

        torch.manual_seed(rank)
        for is_local in (True, False):
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
            adam, scaler = torch.optim.Adam(model.parameters()), None
            if is_local and hasattr(torch.amp, "GradScaler"):
                scaler = torch.amp.GradScaler("cpu")
            ours = hvd.LocalSGD(adam, 1) if is_local else hvd.DistributedOptimizer(adam)
            train(hvd.elastic.TorchState(model, ours, best=None, scaler=scaler))
        with pytest.raises(hvd.HorovodInternalError, match=r"state.model\['0.weight'\] differs"):
            model = torch.nn.Sequential(torch.nn.Linear(2, 2))
            alone = torch.optim.SGD(model.parameters(), 0.1)
            train(hvd.elastic.TorchState(model, alone, best=None, scaler=None))

    run(3, ranks, "--min-ranks 3", PYTHONHASHSEED="random")


def test_a_rank_that_has_joined_commits_the_values_of_the_rank_that_has_not():
    def ranks():
        hvd.init()
        sampler = hvd.elastic.ElasticSampler(range(5), pad=False)

        @hvd.elastic.run
        def train(state):
            sampler.set_epoch(0)
            for index, _ in enumerate(sampler):
                sampler.record_batch(index, 1)
                state.steps += 1
            hvd.join()
            state.commit()
            if hvd.size() == 2:
                assert state.steps == 3 - hvd.rank()
                hvd.barrier()
                if hvd.rank() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                hvd.barrier()
            print(f"{state.steps} steps")

        train(hvd.elastic.ObjectState(sampler=sampler, steps=0))

    assert "] 3 steps" in run(2, ranks, "--min-ranks 1")


def test_what_a_recovery_would_get_wrong_is_refused():
    def ranks():
        hvd.init()

        def refused(phrase, train, period=None, before=lambda _: None):
            model = torch.nn.Linear(1, 1)
            sgd = torch.optim.SGD(model.parameters(), 0.1)
            ours = hvd.LocalSGD(sgd, period) if period else sgd
            state = hvd.elastic.TorchState(model, ours)
            before(state)
            with pytest.raises(hvd.HorovodInternalError, match=phrase):
                hvd.elastic.run(train)(state)

        def backward(state):
            state.model(torch.ones(1)).backward()

        def step(state):
            backward(state)
            state.optimizer.step()
            state.optimizer.zero_grad()

        def repeat(times, *actions):
            return lambda state: [action(state) for action in actions * times]

        commit, save = hvd.elastic.TorchState.commit, hvd.elastic.TorchState.save
        refused("commits do not count", repeat(11, backward, commit, step))
        refused("commits do not count", repeat(2, backward, commit, *[step] * 1000))
        refused("commits do not count", repeat(11, step, commit, step), period=2)
        refused("save.. within a step", repeat(1, backward, save))
        refused("period of LocalSGD is under way", step, period=2, before=step)
        refused("gradients from before", repeat(1, step, commit), before=backward)
        sampler = hvd.elastic.ElasticSampler(range(9))

        def forget_sampler(_):
            sampler.set_epoch(0)
            sampler.record_batch(0, 1)
            raise hvd.HorovodInternalError

        refused("Put it into the state", forget_sampler)

    assert "the latest commits do not count" in run(2, ranks, "--min-ranks 2")


def test_a_gan_that_leaves_gradients_at_every_commit_is_protected_and_admits_a_newcomer():
    def ranks():
        hvd.init()
        models = {name: torch.nn.Linear(1, 1) for name in ("generator", "critic")}
        first, second = (
            hvd.DistributedOptimizer(
                torch.optim.SGD(it.parameters(), 0.01), it.named_parameters(name)
            )
            for name, it in models.items()
        )
        state = hvd.elastic.ObjectState(**models, first=first, second=second, steps=0, sizes=[])

        @hvd.elastic.run
        def train(state):
            print(f"{hvd.size()} ranks go on from step {state.steps}")
            state.sizes.append(hvd.size())
            while state.steps < 15 or hvd.size() < 2:
                for model, optimizer in (state.critic, second), (state.generator, first):
                    model.zero_grad()
                    state.critic(state.generator(torch.ones(1))).tanh().backward()
                    optimizer.step()
                state.steps += 1
                if state.steps == 14 and state.sizes == [2] and hvd.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                state.commit()

        train(state)

    output = run(2, ranks, "--min-ranks 1 --max-restarts 1")
    assert "1 ranks go on from step 13" in output and "do not count" not in output, output
    assert output.count("2 ranks go on") == 4


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs PyTorch 2.3")
def test_a_scaler_unscales_again_after_a_failure_and_a_sync_from_a_stale_rank_0_is_refused():
    def ranks():
        hvd.init()
        weight = torch.nn.Parameter(torch.zeros(1))
        sgd, scaler, faults = torch.optim.SGD([weight], 1), torch.amp.GradScaler("cpu"), [1]

        def fail_once(*_):
            if faults and faults.pop():
                raise hvd.HorovodInternalError

        @hvd.elastic.run
        def train(state):
            scaler.scale(weight.sum()).backward()
            scaler.step(sgd)
            scaler.update()

        sgd.register_step_pre_hook(fail_once)
        train(hvd.elastic.TorchState(optimizer=sgd))
        assert weight.item() == -1

        class Own(hvd.elastic.ObjectState):
            steps = 0

            def sync(self):
                self.steps = hvd.broadcast_object(self.steps, 0 if is_wrong else self.root_rank)
                self.window = []

        @hvd.elastic.run
        def commit_alone(state):
            # Rank 0 has joined, and so misses the commit.
            if hvd.rank() == 1 and state.steps == 0:
                state.steps, state.window = 1, [1]
                state.commit()
                raise hvd.HorovodInternalError

        is_wrong = False
        commit_alone(state := Own())
        assert state.steps == 1
        is_wrong = True
        with pytest.raises(hvd.HorovodInternalError, match="replaced state.steps by the value"):
            commit_alone(Own())

    run(2, ranks, "--min-ranks 2")


def test_a_rank_that_has_caught_up_after_a_join_is_compared_again():
    def ranks():
        hvd.init()

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 1:
                state.commit()
            hvd.join()
            state.commit()
            state.loss = hvd.rank()
            state.commit()

        with pytest.raises(hvd.HorovodInternalError, match=r"state\.loss differs"):
            train(hvd.elastic.ObjectState(loss=0))

    run(2, ranks, "--min-ranks 2")


def test_a_lone_rank_admits_a_newcomer_within_a_period_of_local_sgd():
    def ranks():
        hvd.init()
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.LocalSGD(torch.optim.SGD([weight], 1), period=10**9)

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 1 and not state.steps:
                os.kill(os.getpid(), signal.SIGKILL)
            hvd.barrier()
            while hvd.size() == 1:
                optimizer.step()
                state.steps += 1
                state.commit()
            return state.steps

        assert train(hvd.elastic.TorchState(optimizer=optimizer, steps=0)) > 0

    run(2, ranks, "--min-ranks 1 --max-restarts 1")


def test_a_newcomer_that_is_in_an_earlier_function_than_the_job_is_refused():
    def ranks():
        hvd.init()
        state, attempts = hvd.elastic.ObjectState(), []

        @hvd.elastic.run
        def first(state):
            pass

        @hvd.elastic.run
        def second(state):
            attempts.append(hvd.size())
            hvd.barrier()
            if hvd.rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            while len(attempts) < 3:
                state.check_host_updates()

        first(state)
        second(state)

    assert "first elastic function" in run(2, ranks, "--min-ranks 1 --max-restarts 1")


@pytest.mark.parametrize("length", [0, 1, 7, 23, 24])
def test_a_sampler_that_does_not_pad_gives_each_sample_once_when_the_size_changes(
    length, monkeypatch
):
    from ringfuse.torch.elastic import _sampler

    def step(state, size):
        """All ranks take one batch of 2, and rank 0's state is committed."""
        for rank in reversed(range(size)):
            monkeypatch.setattr(_sampler, "world", partial(SimpleNamespace, rank=rank, size=size))
            sampler = hvd.elastic.ElasticSampler(range(length), pad=False)
            sampler.load_state_dict(state)
            seen.extend(list(sampler)[:2])
            sampler.record_batch(0, 2)
        return sampler.state_dict()

    seen, state = [], {"epoch": 1, "processed_num": 0}
    for size in (3, 2, 4, 1, 3, 3):
        state = step(state, size)
    assert sorted(seen) == list(range(length))
