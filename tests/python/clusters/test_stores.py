"""Launchers on two hosts with no settings. The package has no MPI, and uses their store."""

import sys

import pytest
from programs import assert_healthy

# Each launcher with an MPI library that works under it.
LAUNCHERS = {
    "mpirun.openmpi -H node-a:2,node-b:1": "libmpi.so.40",
    "mpirun.mpich -hosts node-a:2,node-b:1 -n 3": "libmpi.so.12",
    "srun --mpi=pmix -N 2 -n 3": "libmpi.so.40",
    "srun --mpi=pmi2 -N 2 -n 3": "libmpi.so.12",
}


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    request.getfixturevalue("slurm" if request.param.startswith("srun") else "ssh")
    # Open MPI passes on only the variables that it is told to.
    forward = " -x PATH -x PYTHONPATH -x MPI4PY_LIBMPI" if "openmpi" in request.param else ""
    return f"MPI4PY_LIBMPI={LAUNCHERS[request.param]} {request.param}{forward}"


def test_a_job_needs_no_settings(cluster, launcher):
    assert_healthy(cluster.run(f"{launcher} ringfuse doctor"), 3, 2)


# This uses the extension directly, because importing PyTorch would take most of the test's time.
WITH_MPI = """
import sys
from ringfuse._native import Job, Settings

JOB = Job()

def job():
    comm = JOB.start(Settings())
    place = comm.rank, comm.size, len(set(comm.hosts))
    JOB.leave(None)
    return place

places = [job(), job()] if sys.argv[1] == "ringfuse" else []
from mpi4py import MPI
places.append(job())
assert set(places) == {(MPI.COMM_WORLD.rank, 3, 2)}, places
sys.stdout.write(f"MPI adds up to {MPI.COMM_WORLD.allreduce(1)}\\n")
"""


@pytest.mark.parametrize("first", ["ringfuse", "mpi4py"])
def test_the_program_can_use_mpi_too(cluster, launcher, tmp_path, first):
    (tmp_path / "script.py").write_text(WITH_MPI)
    output = cluster.run(f"{launcher} {sys.executable} {tmp_path}/script.py {first}")
    assert output.count("MPI adds up to 3") == 3, output


TWO_JOBS = """
import sys
import ringfuse.torch as hvd

comm = None
if sys.argv[1] == "mpi4py":
    from mpi4py import MPI
    comm = MPI.COMM_WORLD
for _ in range(2):
    hvd.init(comm)
    assert hvd.allgather_object(hvd.cross_rank()) == [0, 1]
    hvd.shutdown()
"""


def test_torchruns_store_passes_the_address_more_than_once(cluster, tmp_path):
    (tmp_path / "script.py").write_text(TWO_JOBS)
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr node-a"
    agents = [
        cluster.start(f"{torchrun} --node-rank {rank} {tmp_path}/script.py torchrun", host)
        for rank, host in enumerate(["node-a", "node-b"])
    ]
    for agent in agents:
        agent.finish()


def test_an_mpi4py_communicator_passes_the_address_more_than_once(ssh, tmp_path):
    (tmp_path / "script.py").write_text(TWO_JOBS)
    mpirun = "MPI4PY_LIBMPI=libmpi.so.12 mpirun.mpich -hosts node-a,node-b -n 2"
    ssh.run(f"{mpirun} {sys.executable} {tmp_path}/script.py mpi4py")


def test_a_rank_that_never_starts_is_an_error_at_the_start_timeout(cluster, launcher):
    # The last rank stays until another one has failed.
    rank = "${PMIX_RANK:-$PMI_RANK}"
    absent = "until [ -e failed ]; do sleep 0.1; done; exit 1"
    present = "RINGFUSE_START_TIMEOUT=1s ringfuse doctor || { touch failed; exit 1; }"
    line = f"rm -f failed; {launcher} sh -c 'if [ {rank} = 2 ]; then {absent}; fi; {present}'"
    assert "not all 3 ranks have started" in cluster.run(line, status=None)


def test_rank_0s_error_reaches_the_other_ranks(slurm):
    line = "srun --mpi=pmi2 --label -N 2 ringfuse doctor"
    output = slurm.run(line, status=None, RINGFUSE_INTERFACE="ib0,ib1")
    assert '1: ringfuse: rank 0 cannot set up the rendezvous: RINGFUSE_INTERFACE="ib0' in output


def test_a_launcher_that_offers_only_pmix_gives_the_size_through_it(ssh):
    mpirun = "mpirun.openmpi -H node-a,node-b -x PATH -x PYTHONPATH"
    assert_healthy(ssh.run(f"{mpirun} env -u OMPI_COMM_WORLD_SIZE ringfuse doctor"), 2, 2)


def test_without_a_store_the_error_says_what_to_add(slurm):
    assert "Add `--mpi=pmi2` to srun" in slurm.run("srun -N 2 ringfuse doctor", status=None)


def test_children_of_a_step_of_one_task_are_one_job(slurm):
    ranks = "for rank in 0 1; do RANK=$rank WORLD_SIZE=2 MASTER_PORT=1 ringfuse doctor & done; wait"
    assert_healthy(slurm.run(["srun", "-n", 1, "sh", "-c", ranks]), 2, 1)
