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
