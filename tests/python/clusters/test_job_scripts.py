"""The job scripts of docs/clusters.md, each with the training examples in Rust and in PyTorch."""

import re

import pytest
from programs import PYTORCH_DIGITS, ROOT, TRAIN, assert_trained

MANUAL = (ROOT / "docs/clusters.md").read_text()


class Scripts:
    """Writes the manual's scripts into a folder that has the program. The manual has 4 ranks on
    each host. This makes that 2 for Rust, and 1 for PyTorch, which is slow to import."""

    def __init__(self, folder, is_rust):
        self.folder, self.is_rust, self.ranks = folder, is_rust, 4 if is_rust else 2
        (folder / "train").symlink_to(TRAIN)
        (folder / "train.py").symlink_to(PYTORCH_DIGITS)
        (folder / "data").symlink_to(PYTORCH_DIGITS.with_name("data"))

    def write(self, heading, index=0):
        section = MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        script = re.findall(r"(?s)```sh\n(.*?)```", section)[index]
        script = re.sub(r"\b4\b", str(self.ranks // 2), script)
        if self.is_rust:
            script = script.replace("python train.py", "./train")
            script = script.replace("train.py", "--no-python ./train")
            # With the `mpi` feature, srun must offer what the program's MPI library needs.
            if b"libmpi.so.40" in TRAIN.read_bytes():
                script = script.replace("--mpi=pmi2", "--mpi=pmix")
        (self.folder / "job").write_text(script)


@pytest.fixture(params=["rust", "pytorch"])
def scripts(request, tmp_path):
    return Scripts(tmp_path, request.param == "rust")


def test_ssh(ssh, scripts):
    scripts.write("ssh")
    assert_trained(ssh.run("bash -e job", cwd=scripts.folder), scripts.ranks)


def test_slurm(slurm, scripts):
    scripts.write("Slurm")
    # `sbatch --wait` would look at the job only every few seconds.
    slurm.run("sbatch --output output job", cwd=scripts.folder)
    slurm.run("while squeue --noheader | grep -q .; do sleep 0.2; done")
    assert_trained((scripts.folder / "output").read_text(), scripts.ranks)


@pytest.mark.parametrize(("index", "mpi"), [(0, "openmpi"), (1, "mpich")])
def test_mpirun(ssh, scripts, index, mpi):
    scripts.write("mpirun", index)
    line = f'mpirun() {{ mpirun.{mpi} "$@"; }}; set -e; . ./job'
    assert_trained(ssh.run(line, cwd=scripts.folder), scripts.ranks)


def test_torchrun(cluster, scripts):
    scripts.write("torchrun")
    cluster.run("head -c 24 /dev/urandom | base64 > ~/.ringfuse-secret")
    jobs = [cluster.start("bash -e job", host, scripts.folder) for host in ("node-a", "node-b")]
    assert_trained("".join(job.finish() for job in jobs), scripts.ranks)
