"""One cluster for all tests of this folder, whose daemons start when a test first needs them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import Cluster
from programs import ROOT, TRAIN


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, ["apt-get", "ip", "ssh-keygen"])):
        pytest.skip("a cluster needs root, Debian's packages, iproute2 and OpenSSH's client")
    daemons = subprocess.check_output(ROOT / "scripts/unpack-daemons", text=True).strip()
    if not (TRAIN.exists() and TRAIN.with_name("elastic").exists()):
        subprocess.run(["cargo", "build", "--examples"], cwd=ROOT, check=True)
    folder = tmp_path_factory.mktemp("cluster")
    # The commands that the manual's job scripts use.
    (folder / "bin").mkdir()
    python = f"PYTHONPATH={shlex.quote(os.environ.get('PYTHONPATH', ''))} exec {sys.executable}"
    modules = {"python": "", "ringfuse": "-m ringfuse", "torchrun": "-m torch.distributed.run"}
    for name, module in modules.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\n{python} {module} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    # mpi4py looks for MPICH under a name that Debian does not use.
    (folder / "lib").mkdir()
    for library in Path("/usr/lib").glob("*/libmpich.so.12"):
        (folder / "lib/libmpi.so.12").symlink_to(library)
    environment = {
        "LD_LIBRARY_PATH": str(folder / "lib"),
        "PATH": f"{folder}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        # MPI's own traffic must avoid docker0, and must not take the hosts for one machine.
        "OMPI_MCA_oob_tcp_if_include": "eth0",
        "OMPI_MCA_btl_tcp_if_include": "eth0",
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        # Over UCX's TCP transport, MPICH 4.0 sometimes hangs in MPI_Finalize: one rank waits for an
        # acknowledgement from a rank that is already in the launcher's barrier.
        "UCX_TLS": "self,posix",
    }
    started = Cluster(folder, daemons, environment)
    yield started
    started.close()


@pytest.fixture(scope="session")
def ssh(cluster):
    cluster.start_sshd()
    return cluster


@pytest.fixture(scope="session")
def slurm(cluster):
    cluster.start_slurm()
    return cluster
