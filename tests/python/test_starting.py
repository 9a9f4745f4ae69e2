"""Jobs that Python itself starts, and the worker processes of their ranks."""

import sys
import textwrap

import pytest
import torch
from launching import RINGFUSE, finish, free_port, start

import ringfuse
import ringfuse.torch as hvd

IMPORTS = "import os, sys, pytest, torch\nimport ringfuse.torch as hvd\n"


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "script.py"
        path.write_text(IMPORTS + textwrap.dedent(source))
        return [sys.executable, path]

    return write


SPAWNED = """
    import gc
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    def gradient(rank, group=None, process_set=None):
        model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model.register_comm_hook(process_set, hvd.allreduce_hook)
        gc.freeze()
        model(torch.tensor([float(rank)])).backward()
        return model.module.weight.grad.item()

    def main(rank):
        hvd.init()
        dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
        if hvd.size() == 1:
            with pytest.raises(ValueError, match="hvd.init.. after init_process_group"):
                gradient(rank)
        hvd.shutdown()
        for _ in range(2):
            hvd.init()
            assert (hvd.rank(), hvd.size(), gradient(rank)) == (rank, 2, 0.5)
            alone = [dist.new_group([each]) for each in range(2)][rank]
            with pytest.raises(ValueError, match="process set of the same ranks"):
                gradient(rank, alone)
            sets = [hvd.add_process_set([each]) for each in range(2)]
            assert gradient(rank, alone, sets[rank]) == rank
            hvd.shutdown()
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
"""


def test_init_takes_its_ranks_from_torch_distributed_and_the_hook_checks_them(script):
    # These are the variables of a Slurm step of one task, in which Lightning's launcher often runs.
    finish(start(script(SPAWNED), SLURM_STEP_NUM_TASKS="1", SLURM_PROCID="0"))


TOO_EARLY = """
    def main(rank, port):
        hvd.init()
        address = f"tcp://127.0.0.1:{port}"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([torch.zeros(1)], lr=1))
        with pytest.raises(RuntimeError, match="after init_process_group"):
            optimizer.step()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
"""


def test_processes_that_have_each_started_a_job_of_one_rank_do_not_train_alone(script):
    finish(start([*script(TOO_EARLY), free_port()]))


WORKERS = """
    evens = hvd.ProcessSet([0])
    if sys.argv[1] == "top" or __name__ == "__main__":
        hvd.init(process_sets=[evens])

    def collate(_):
        with pytest.raises(hvd.HorovodInternalError if sys.argv[1] == "top" else ValueError):
            hvd.allreduce(torch.ones(1))
        return hvd.rank(), hvd.size(), hvd.local_rank(), evens.included()

    if __name__ == "__main__":
        options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": sys.argv[2]}
        [place] = torch.utils.data.DataLoader([0], **options)
        assert tuple(place) == (hvd.rank(), 2, hvd.rank(), hvd.rank() == 0)
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
"""


@pytest.mark.parametrize("arguments", [("top", "spawn"), ("top", "forkserver"), ("main", "spawn")])
def test_workers_that_import_the_script_know_their_rank(script, arguments):
    finish(start([*RINGFUSE, "run", "-n", 2, *script(WORKERS), *arguments]))


@pytest.fixture
def deadline(monkeypatch):
    for variable in ("RINGFUSE_START_TIMEOUT", "RINGFUSE_STALL_TIMEOUT"):
        monkeypatch.setenv(variable, "120s")


def test_run_returns_each_ranks_result(deadline):
    offset = 10

    def train(value, scale):
        hvd.init()
        return hvd.rank(), hvd.allreduce(torch.tensor(value * scale + offset), op=hvd.Sum)

    assert ringfuse.run(train, (1,), {"scale": 2}, 2) == [(0, 24), (1, 24)]
    assert ringfuse.run(abs, [-1], np=2, use_gloo=True) == [1, 1]
    with pytest.raises(ValueError, match="num_proc"):
        ringfuse.run(abs, [-1], num_proc=0)


def test_run_raises_the_failure_that_caused_the_others(deadline):
    def train():
        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("the cause")
        hvd.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        ringfuse.run(train, num_proc=2)
    assert "on rank 1" in str(caught.value.__cause__) and "in train" in str(caught.value.__cause__)


def test_run_reports_an_exit_and_what_cannot_be_pickled():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        raise Odd(1, 2)

    with pytest.raises(RuntimeError, match="rank 0 has failed with .*Odd: 1 and 2"):
        ringfuse.run(fail)
    with pytest.raises(RuntimeError, match="status is 3"):
        ringfuse.run(sys.exit, [3])
    with pytest.raises(TypeError, match="generator"):
        ringfuse.run(lambda: (each for each in []))
