"""Random elastic scripts, whose ranks fail, die and arrive wherever a script may commit.

A script keeps a log of its passes and steps in its state. One process then repeats the log, and
must get the same weights. TEST_SCRIPTS is the number of scripts.

The ranks are forked from one process, because importing PyTorch takes longer than a script does.
"""

import contextlib
import os
import random
import signal
import sys
import time
import traceback

import pytest
import torch
from launching import finish, start
from torch import distributed, nn, optim

import ringfuse.torch as hvd
from ringfuse._horovod.job import JOB

SCRIPTS, AT_ONCE = int(os.environ.get("TEST_SCRIPTS", "12")), 20
SAMPLES, BATCH, EPOCHS = 37, 2, 2
POINTS = ["after the pass", "after the step", "after the batch", "after the epoch"]
# The exit statuses of a rank.
RIGHT, WRONG, REFUSED, TOO_LATE = range(4)


class Script:
    def __init__(self, seed):
        pick = random.Random(seed).choice
        self.kind = pick(["reduced", "sharded", "local", "DDP", "by hand"])
        self.size, self.passes = pick([2, 3]), pick([1, 2, 2, 3])
        self.period = pick([1, 2, 3]) if self.kind == "local" else 1
        self.declares_passes, self.has_scheduler = pick([True, False]), pick([True, False])
        self.joins = self.kind in ("reduced", "sharded") and self.passes == 1
        self.clears_first, self.clears_at_top = pick([True, False]), pick([True, False])
        self.clears = pick(["optimizer", "model", "zeros", "data"])
        self.leaves_gradients = self.clears_first and pick([True, False, False])
        self.skipped_step, self.carries_passes = pick([None, 1, 2]), pick([True, False])
        intervals = [None, None, 1, 1, 2, 3]
        self.commits = {point: pick(intervals) for point in POINTS}
        self.checked_at = pick([None, *POINTS])
        # Each event comes when a rank has passed so many points. One founder always stays.
        events = ["kill", "raise", "arrive", "raise"]
        self.events = {pick(range(1, 36)): pick(events) for _ in range(pick([1, 2, 3]))}
        self.victim = pick(range(self.size))

    @property
    def commits_each_batch(self):
        return 1 in (self.commits["after the step"], self.commits["after the batch"])


class Training:
    """What the ranks and the one process both do."""

    def __init__(self, script):
        torch.manual_seed(0)
        self.script = script
        # With a linear loss and plain SGD, the order of the steps and the averaging does not count.
        self.is_linear = script.kind in ("local", "by hand")
        self.model = self.forward = nn.Linear(SAMPLES, 2).double()
        make = optim.SGD if self.is_linear else optim.Adam
        self.optimizer = make(self.model.parameters(), lr=0.1)
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)

    def backward(self, samples, scale=1):
        outputs = self.forward(torch.eye(SAMPLES).double()[samples])
        ((outputs if self.is_linear else (outputs - 1).square()).sum() * scale).backward()

    def step(self):
        if self.script.kind == "by hand":
            for each in self.model.parameters():
                each.data.sub_(0.1 * each.grad)
            return
        self.optimizer.step()
        if self.script.has_scheduler:
            self.scheduler.step()

    def repeat(self, log):
        for event, samples in log:
            if event == "pass":
                self.backward(samples)
            elif event == "step":
                self.step()
            if event in ("step", "skip"):
                self.model.zero_grad()


class Rank(Training):
    def __init__(self, script, number, door):
        super().__init__(script)
        self.number, self.door, self.points, self.furthest = number, door, 0, 0
        if script.kind == "local":
            self.optimizer = hvd.LocalSGD(self.optimizer, script.period)
        elif script.kind == "DDP":
            # An elastic job has no process group, so this one is of one rank, and `end_step` sums.
            distributed.init_process_group(
                "gloo", store=distributed.HashStore(), rank=0, world_size=1
            )
            self.forward = nn.parallel.DistributedDataParallel(
                self.model, gradient_as_bucket_view=script.declares_passes
            )
        elif script.kind != "by hand":
            self.optimizer = hvd.DistributedOptimizer(
                self.optimizer,
                backward_passes_per_step=script.passes if script.declares_passes else 1,
                op=hvd.Sum,
                shard=script.kind == "sharded",
            )
        self.sampler = hvd.elastic.ElasticSampler(range(SAMPLES), pad=not script.joins)
        self.holders = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        if script.kind == "by hand":
            self.holders = {}
        counts = {"epoch": 0, "batches": 0, "passes": 0, "steps": 0}
        self.state = hvd.elastic.TorchState(
            self.model, **self.holders, sampler=self.sampler, log=[], **counts
        )

    def train(self, state):
        script = self.script
        if script.commits_each_batch and not script.joins:
            lost = self.furthest - state.batches
            assert lost <= 2 * script.passes * (script.period + 1), f"{lost} batches are undone"
        self.furthest = state.batches
        if script.clears_at_top:
            self.clear()
        while state.epoch < EPOCHS:
            self.sampler.set_epoch(state.epoch)
            for index, batch in enumerate(
                torch.utils.data.BatchSampler(self.sampler, BATCH, False)
            ):
                self.batch(state, index, batch)
            if state.passes and (not script.carries_passes or state.epoch == EPOCHS - 1):
                self.end_step(state)
                self.clear()
            if script.joins or (script.kind == "local" and not state.passes):
                hvd.join_and_sync(self.model, *self.holders.values())
                # A rank that has joined needs these to make the same calls. Its log stays behind.
                counts = hvd.allreduce(torch.tensor([state.batches, state.steps]), op=hvd.Max)
                state.batches, state.steps = counts.tolist()
            state.log.append(("epoch", None))
            state.epoch += 1
            self.point("after the epoch", state.epoch)

    def batch(self, state, index, batch):
        script = self.script
        if script.clears_first and not state.passes:
            self.clear()
        state.passes += 1
        is_local = script.kind == "DDP" and state.passes < script.passes
        with self.forward.no_sync() if is_local else contextlib.nullcontext():
            self.backward(batch, hvd.size() if script.kind == "local" else 1)
        state.log.append(("pass", hvd.allgather(torch.tensor(batch)).tolist()))
        self.sampler.record_batch(index, BATCH)
        self.furthest = state.batches = state.batches + 1
        self.point("after the pass", state.batches)
        if state.passes >= script.passes:
            self.end_step(state)
        self.point("after the step", state.batches)
        if not state.passes and script.leaves_gradients:
            self.backward(batch)
        elif not state.passes and not script.clears_first:
            self.clear()
        self.point("after the batch", state.batches)

    def end_step(self, state):
        is_skipped = state.steps == self.script.skipped_step
        if not is_skipped:
            for each in self.model.parameters() if self.script.kind in ("DDP", "by hand") else []:
                hvd.allreduce_(each.grad, op=hvd.Sum)
            self.step()
        state.log.append(("skip" if is_skipped else "step", None))
        state.passes, state.steps = 0, state.steps + 1

    def clear(self):
        if self.script.clears == "data" and self.script.kind not in ("reduced", "sharded"):
            for each in self.model.parameters():
                if each.grad is not None:
                    each.grad.data.zero_()
        else:
            holder = self.optimizer if self.script.clears == "optimizer" else self.model
            holder.zero_grad(set_to_none=self.script.clears != "zeros")

    def point(self, name, count):
        self.event()
        if (interval := self.script.commits[name]) and count % interval == 0:
            self.state.commit()
        elif name == self.script.checked_at:
            self.state.check_host_updates()
        self.event()

    def event(self):
        self.points += 1
        event = self.script.events.get(self.points)
        if self.number != self.script.victim or event is None:
            return
        if event == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif event == "raise":
            raise hvd.HorovodInternalError("a fault")
        elif self.door is not None:
            os.write(self.door, b".")
            self.door = None
            while not JOB.has_newcomers():
                time.sleep(0.002)

    def check(self):
        """Rank 0 has the most batches, so its log is complete even if other ranks have joined."""
        log = hvd.broadcast_object(self.state.log)
        alone = Training(self.script)
        alone.repeat(log)
        torch.testing.assert_close(self.model.state_dict(), alone.model.state_dict())
        assert [event for event, _ in log].count("epoch") == EPOCHS
        passes = []
        for event, samples in log:
            passes += [samples] if event == "pass" else []
            if event == "epoch":
                # Only an epoch's last pass is padded.
                earlier = sum(passes[:-1], [])
                last = passes[-1] if self.script.joins else set(passes[-1]) - set(earlier)
                assert sorted([*earlier, *last]) == list(range(SAMPLES))
                assert len(earlier) + len(passes[-1]) < SAMPLES + 4
                passes = []


def run_rank(script, number, door):
    os.environ.update(RINGFUSE_RANK=str(number), RINGFUSE_SIZE=str(script.size))
    if number == script.size:
        os.read(door[0], 1)
    try:
        hvd.init()
    except hvd.HorovodInternalError as error:
        assert "the job finished" in str(error)
        return TOO_LATE
    rank = Rank(script, number, door[1])
    try:
        hvd.elastic.run(rank.train)(rank.state)
    except hvd.HorovodInternalError as error:
        if "commits do not count" not in str(error) or script.commits_each_batch:
            raise
        return REFUSED
    # The victim may have died after the others' last collective.
    with contextlib.suppress(hvd.HorovodInternalError):
        rank.check()
        hvd.shutdown()
        return RIGHT
    return TOO_LATE


def fork_rank(*arguments):
    if pid := os.fork():
        return pid
    status = WRONG
    try:
        status = run_rank(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def run_script(seed):
    script, door = Script(seed), os.pipe()
    os.environ["RINGFUSE_JOB"] = f"script {seed} of {os.getpid()}"
    print(f"script {seed}: {vars(script)}", flush=True)
    *founders, newcomer = [fork_rank(script, number, door) for number in range(script.size + 1)]
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in founders]
    os.kill(newcomer, signal.SIGKILL)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(newcomer, 0)[1]))
    for end in door:
        os.close(end)
    assert set(statuses) - {-signal.SIGKILL, TOO_LATE} in ({RIGHT}, {REFUSED}), statuses
    print("refused" if REFUSED in statuses else "right", flush=True)


@pytest.mark.parametrize("first", range(0, SCRIPTS, AT_ONCE))
def test_each_sample_counts_once_or_the_script_is_refused(first):
    count = min(AT_ONCE, SCRIPTS - first)
    lines = finish(start([sys.executable, __file__, first, count])).splitlines()
    assert lines.count("right") + lines.count("refused") == count
    assert lines.count("right") >= count // 2


if __name__ == "__main__":
    # An optimizer would import this in each rank.
    import torch._dynamo

    os.environ.update(RINGFUSE_MIN_RANKS="1", RINGFUSE_STALL_TIMEOUT="30s")
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        run_script(seed)
