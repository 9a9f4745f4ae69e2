"""Starting, ending and failing. The nested functions are the ranks' programs."""

import os
import re
import shutil
import signal
import sys
import time

import pytest
import torch
from launching import HERE, RINGFUSE, finish, free_port, program, run, start

import ringfuse.torch as hvd

EXAMPLE = HERE.parent.parent / "examples" / "pytorch_digits.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def mpirun(ranks):
    launcher = shutil.which("mpirun.mpich") or pytest.skip("it needs MPICH")
    return [launcher, "-hosts", "127.0.0.1", "-np", ranks]


def test_nothing_works_before_init():
    for call in (hvd.rank, hvd.size, hvd.local_rank, hvd.join, hvd.global_process_set.size):
        with pytest.raises(ValueError, match=r"hvd\.init"):
            call()
    hvd.shutdown()
    assert not hvd.is_initialized()


def test_init_works_again_after_shutdown_with_handles_left_and_for_some_ranks():
    def ranks():
        for _ in range(3):
            evens = hvd.ProcessSet([0, 2])
            hvd.init(process_sets=[evens])
            rank = hvd.rank()
            left = hvd.allreduce_async(torch.ones(1), name=f"only on {rank}")
            if evens.included():
                assert hvd.allgather_object(rank, process_set=evens) == [0, 2]
            hvd.shutdown()
            hvd.shutdown()
            with pytest.raises(hvd.HorovodInternalError):
                hvd.synchronize(left)
        hvd.init([0] if rank == 0 else [1, 2])
        print(f"{rank} is with {hvd.allgather_object(rank)}")

    output = run(3, ranks)
    assert "0 is with [0]" in output and "2 is with [1, 2]" in output


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("raise KeyError('oops')", 1, "has given up: KeyError: 'oops'"),
        ("sys.exit(3)", 3, "has crashed"),
        ("sys.exit(0)", 1, "call join()"),
    ],
)
def test_the_end_of_rank_0_reaches_those_who_wait_and_never_waits_for_a_sleeper(
    ending, status, message
):
    def ranks():
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 0:
            exec(os.environ["ENDING"])
        time.sleep(1000 * (hvd.rank() - 1))
        hvd.allreduce(torch.ones(1))

    assert message in run(3, ranks, status=status, ENDING=ending)


def test_waits_release_the_gil_and_answer_ctrl_c():
    def ranks():
        import threading

        def interrupted(call):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt) as caught:
                call()
            return caught

        signal.signal(signal.SIGINT, signal.default_int_handler)
        hvd.init()
        if hvd.rank() == 0:
            handle = hvd.allreduce_async(torch.ones(1), name="late")
            interrupted(lambda: hvd.synchronize(handle))
            # An interrupted blocking call goes on, and does not keep its name in use.
            kept = interrupted(lambda: hvd.allreduce(torch.ones(1), name="blocking"))
        hvd.barrier()
        if hvd.rank() == 1:
            kept = hvd.allreduce(torch.ones(1), name="blocking")
        assert kept and hvd.allreduce(torch.full((1,), 5), name="blocking") == 5
        assert (
            hvd.synchronize(handle)
            if hvd.rank() == 0
            else hvd.allreduce(torch.ones(1), name="late")
        ) == 1
        hvd.shutdown()
        os.environ.update(RINGFUSE_JOB=f"alone {os.getpid()}")
        interrupted(hvd.init)

    run(2, ranks)


def test_forked_data_loaders_are_safe():
    def ranks():
        def collate(batch):
            with pytest.raises(hvd.HorovodInternalError, match="forked child"):
                hvd.allreduce(torch.ones(1))
            return torch.tensor(batch) * hvd.size()

        hvd.init()
        options = {"num_workers": 2, "collate_fn": collate, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(range(6), **options)
        assert [hvd.allreduce(batch).item() for batch in loader] == list(range(0, 12, 2))
        if not (child := os.fork()):
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0 and hvd.allreduce(torch.ones(1)) == 1

    run(2, ranks)


def test_horovods_variables_count_and_warnings_go_to_logging(tmp_path):
    def ranks():
        import logging

        logging.basicConfig(format="logged by %(name)s: %(message)s")
        hvd.init()
        if hvd.rank() == 0:
            with pytest.raises(hvd.HorovodInternalError, match="stalled"):
                hvd.allreduce(torch.ones(1), name="alone")
        else:
            handle = hvd.allreduce_async(torch.ones(1), name="other")
            while not hvd.poll(handle):
                time.sleep(0.01)
            with pytest.raises(hvd.HorovodInternalError, match="stalled"):
                hvd.synchronize(handle)

    output = run(
        2,
        ranks,
        HOROVOD_STALL_CHECK_TIME_SECONDS="0.2",
        HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=" 2 ",
        HOROVOD_FUSION_THRESHOLD="64 mb",
        HOROVOD_LOG_LEVEL="Warning",
        HOROVOD_TIMELINE=str(tmp_path / "trace.json"),
        HOROVOD_CYCLE_TIME="1",
    )
    assert "logged by ringfuse: ringfuse has no use for HOROVOD_CYCLE_TIME" in output
    assert re.search(r"logged by ringfuse: rank \d has waited .* to submit allreduce", output)
    assert (tmp_path / "trace.json").exists()


@pytest.mark.parametrize(
    "variable", ["HOROVOD_FUSION_THRESHOLD", "HOROVOD_LOG_LEVEL", "RINGFUSE_TRANSPORT"]
)
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(ValueError, match=variable):
        hvd.init()


@pytest.mark.parametrize("launcher", ["ringfuse", "mpirun", "torchrun"])
def test_the_example_learns(launcher):
    command = {
        "ringfuse": lambda: [*RINGFUSE, "run", "-np", 2, sys.executable],
        "mpirun": lambda: [*mpirun(2), sys.executable],
        "torchrun": lambda: [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2],
    }[launcher]()
    output = finish(start([*command, EXAMPLE]))
    assert "2 ranks" in output and "test accuracy 0.9" in output


def test_torchruns_store_starts_a_job_of_several_agents_more_than_once():
    def ranks():
        for _ in range(3):
            hvd.init()
            assert hvd.allgather_object(hvd.rank()) == [0, 1]
            hvd.shutdown()

    agent = [*TORCHRUN, "--master-port", free_port(), "--nnodes", 2, "--no-python"]
    for process in [start([*agent, "--node-rank", node, *program(ranks)]) for node in (0, 1)]:
        finish(process)


def test_mpi4py_communicators_make_jobs_and_process_sets():
    def ranks():
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
        for faulty in (0, 2):
            os.environ["RINGFUSE_STALL_TIMEOUT"] = "nonsense" if rank == faulty else ""
            cause = "nonsense" if faulty in (0, rank) else "rank 2 has failed"
            with pytest.raises((ValueError, hvd.HorovodInternalError), match=cause):
                hvd.init(MPI.COMM_WORLD)
        del os.environ["RINGFUSE_STALL_TIMEOUT"]
        part = MPI.COMM_WORLD.Split(rank % 2, rank)
        hvd.init(part)
        assert hvd.allgather_object(rank) == [[0, 2], [1]][rank % 2]
        hvd.shutdown()
        subset = hvd.ProcessSet(part)
        hvd.init(MPI.COMM_WORLD, [subset])
        assert (
            hvd.allgather_object(rank, process_set=subset)
            == subset.ranks
            == [[0, 2], [1]][rank % 2]
        )

    pytest.importorskip("mpi4py")
    # The wheel of mpi4py finds Debian's Open MPI. Debian's MPICH has a name that it does not know.
    launcher = shutil.which("mpirun.openmpi") or pytest.skip("it needs Open MPI")
    options = "--allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
    finish(start([launcher, *options.split(), "-np", 3, *program(ranks)], MPI4PY_MPIABI="openmpi"))


def test_an_mpi4py_communicator_is_refused_if_mpi_has_not_started_the_ranks():
    def ranks():
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        for arguments in [(world,), (world.Dup(),), (None, [hvd.ProcessSet(world)])]:
            with pytest.raises(ValueError, match=r"started 2 ranks.*COMM_WORLD has only.*mpirun"):
                hvd.init(*arguments)
        hvd.init(MPI.COMM_SELF)
        assert hvd.size() == 1

    pytest.importorskip("mpi4py")
    shutil.which("mpirun.openmpi") or pytest.skip("it needs Open MPI")
    alone = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self"}
    run(2, ranks, MPI4PY_MPIABI="openmpi", **alone)


@pytest.mark.parametrize("tensor", ["torch.ones(1)", "same"])
def test_a_rank_cannot_queue_calls_without_limit(tensor):
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        group, alone = dist.new_group(), dist.new_group([0])
        make = eval(f"lambda: {os.environ['TENSOR']}", {"torch": torch, "same": torch.ones(1)})
        for _ in range(70_000 * dist.get_rank()):
            dist.irecv(make(), 0, group)
        # While rank 0's calls match, the receives themselves do not count as stalled.
        while dist.get_rank() == 0:
            dist.barrier(alone)
            time.sleep(0.1)

    output = run(2, ranks, status=1, TENSOR=tensor, RINGFUSE_STALL_TIMEOUT="3s")
    assert "rank 1 is too far ahead" in output, output


def test_a_forked_child_gets_an_error_from_stats_and_from_its_parents_handles():
    def ranks():
        hvd.init()
        handle = hvd.allreduce_async(torch.ones(1))
        if (child := os.fork()) == 0:
            for call in [hvd.stats, lambda: hvd.poll(handle), lambda: hvd.synchronize(handle)]:
                with pytest.raises(hvd.HorovodInternalError, match="forked child"):
                    call()
            sys.exit()
        assert (os.waitpid(child, 0)[1], hvd.synchronize(handle).item()) == (0, 1)

    run(1, ranks)


def test_a_forked_child_gets_an_error_from_its_parents_work():
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        work = dist.irecv(torch.ones(1), 0) if dist.get_rank() else None
        if work and (child := os.fork()) == 0:
            with pytest.raises(RuntimeError, match="forked child"):
                work.get_future()
            os._exit(0)
        assert not work or os.waitpid(child, 0)[1] == 0
        dist.barrier()
        work.wait() if work else dist.send(torch.ones(1), 1)

    run(2, ranks)


def test_the_command_is_all_there_and_passes_signals_on():
    assert "Usage: ringfuse" in finish(start([*RINGFUSE, "--help"]))
    assert "1024" in finish(start([*RINGFUSE, "bench", "-n", 2, "--plain", 1024]))
    job = start([*RINGFUSE, "run", "-np", 2, "sh", "-c", "echo up; exec sleep 1000"])
    assert "up" in job.stdout.readline()
    job.send_signal(signal.SIGTERM)
    finish(job, 128 + signal.SIGTERM)
