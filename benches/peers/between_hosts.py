"""Times collectives between hosts, beside Open MPI and Gloo.

usage: between_hosts.py RINGFUSE_COMMAND [WORD]

With a word, it runs only the cases whose description has that word. The hosts are network
namespaces, so this needs root. Run `compare` first, which installs the peers.
"""

import contextlib
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("PEERS_DIR", Path.home() / ".cache" / "ringfuse-peers"))
PREFIX = f"ringfuse-bench-{os.getpid()}-"
SHAPE = "root tbf rate 1gbit burst 256kb limit 16mb"
LONG_LINK = "cargo run --quiet --release --package ringfuse-test-support --example long_link"


class Case(NamedTuple):
    op: str
    hosts: int
    ranks_on_each: int
    size: int = 64 << 20
    is_limited: bool = True
    round_trip_ms: int = 0
    loss: float = 0
    congestion_control: str = "cubic"

    def pin(self, host: int | str) -> str:
        """Starts a command. Where the cores set the pace, each host gets one."""
        return "" if self.is_limited else f"taskset -c {host}"

    def __str__(self) -> str:
        link = "1 Gbit/s" if self.is_limited else "unlimited"
        if self.round_trip_ms:
            link += f", {self.round_trip_ms} ms, {self.loss:.1%} loss, {self.congestion_control}"
        return f"{self.op} of {self.size} B, {self.hosts} x {self.ranks_on_each} ranks, {link}"


CASES = [
    Case("allreduce", 4, 1),
    Case("allreduce", 4, 2),
    Case("reducescatter", 4, 2),
    Case("allgather", 4, 2),
    Case("allreduce", 2, 1, round_trip_ms=20),
    Case("allreduce", 2, 2, round_trip_ms=20),
    Case("allreduce", 2, 1, 16 << 20, round_trip_ms=50, loss=0.001),
    Case("allreduce", 2, 1, round_trip_ms=50, loss=0.001, congestion_control="bbr"),
    *(Case("allreduce", 2, 1, size, is_limited=False) for size in (4, 1 << 10, 1 << 20, 64 << 20)),
]


def run(command: str) -> None:
    subprocess.run(shlex.split(command), check=True)


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


@contextlib.contextmanager
def network(case: Case) -> Iterator[None]:
    """Hosts on a switch or, if there is a round trip, at the ends of one long link."""
    switch, names = f"{PREFIX}switch", [PREFIX + address(host) for host in range(case.hosts)]
    with contextlib.ExitStack() as stack:
        for name in [switch, *names]:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
            run(f"ip -n {name} link set lo up")
        if case.round_trip_ms:
            link = [*LONG_LINK.split(), str(case.round_trip_ms), str(case.loss), *names]
            relay = subprocess.Popen(link, cwd=HERE, stdout=subprocess.PIPE)
            stack.callback(relay.terminate)
            assert relay.stdout and relay.stdout.readline()
        else:
            run(f"ip -n {switch} link add switch up type bridge")
        for host, name in enumerate(names):
            if case.round_trip_ms:
                run(f"ip -n {name} link set eth0 mtu 9000 txqueuelen 10000")
            else:
                run(f"ip -n {switch} link add port{host} type veth peer eth0 netns {name}")
                run(f"ip -n {switch} link set port{host} master switch up")
                if case.is_limited:
                    run(f"tc -n {switch} qdisc add dev port{host} {SHAPE}")
            run(f"ip -n {name} address add {address(host)}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
            route = f"10.77.0.0/24 dev eth0 congctl {case.congestion_control}"
            run(f"ip -n {name} route replace {route}")
            if case.is_limited:
                run(f"tc -n {name} qdisc add dev eth0 {SHAPE}")
        yield


def seconds(case: Case, commands: list[tuple[int, str]]) -> float:
    """Runs each command on its host. Returns the time that the first one prints."""
    processes = [
        subprocess.Popen(
            [
                *f"ip netns exec {PREFIX}{address(host)} {case.pin(host)} timeout 300".split(),
                "sh",
                "-c",
                command,
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        for host, command in commands
    ]
    outputs = [process.communicate()[0] for process in processes]
    figure = re.search(rf"(?m)^{case.size} ([\d.]+)$", outputs[0])
    if not figure or any(process.returncode for process in processes):
        sys.exit(f"this has failed: {commands[0][1]}\n{outputs[0]}")
    return float(figure[1]) / 1e6


def open_mpi(case: Case) -> float:
    program = "openmpi.bin" if case.op == "allreduce" else f"openmpi.move {case.op}"
    slots = ",".join(f"{address(host)}:{case.ranks_on_each}" for host in range(case.hosts))
    with tempfile.TemporaryDirectory() as folder:
        # mpirun takes this for ssh. It tells hosts apart by their names.
        agent = Path(folder) / "agent"
        agent.write_text(
            "#!/bin/sh\nhost=$1; shift\n"
            f"exec {case.pin('$((${host##*.} - 1))')} "
            f'ip netns exec {PREFIX}$host unshare -u sh -c "hostname host-${{host##*.}}; $*"\n'
        )
        agent.chmod(0o700)
        mpirun = (
            f"{CACHE}/openmpi/bin/mpirun --allow-run-as-root -H {slots} --bind-to none"
            f" --prtemca plm_ssh_agent {agent} --mca pml ob1 --mca btl self,sm,tcp"
            " --mca mpi_yield_when_idle 1"
        )
        return seconds(case, [(0, f"{mpirun} {CACHE}/{program} {case.size}")])


def on_each_rank(case: Case, rank_variable: str, command: str) -> float:
    ranks = range(case.hosts * case.ranks_on_each)
    commands = [(rank // case.ranks_on_each, f"{rank_variable}={rank} {command}") for rank in ranks]
    return seconds(case, commands)


def gloo(case: Case) -> float:
    command = (
        f"WORLD_SIZE={case.hosts * case.ranks_on_each} MASTER_ADDR={address(0)} MASTER_PORT=29500 "
        f"GLOO_SOCKET_IFNAME=eth0 {CACHE}/torch/bin/python -W ignore {HERE}/torch_peers.py gloo "
        f"{case.op} {case.size}"
    )
    return on_each_rank(case, "RANK", command)


def ringfuse(case: Case, program: str, encryption: str) -> float:
    command = (
        f"RINGFUSE_SIZE={case.hosts * case.ranks_on_each} RINGFUSE_COORDINATOR={address(0)}:29501 "
        f"RINGFUSE_SECRET={secrets.token_hex()} RINGFUSE_ENCRYPTION={encryption} "
        f"{program} bench --plain --op {case.op} {case.size}"
    )
    return on_each_rank(case, "RINGFUSE_RANK", command)


def main() -> None:
    program, word = [*sys.argv[1:], ""][:2]
    print("Open MPI ms", "Gloo ms", "ringfuse ms", "unencrypted ms", "case", sep="\t", flush=True)
    for case in CASES:
        if word in str(case):
            with network(case):
                ours = [ringfuse(case, program, encryption) for encryption in ("on", "off")]
                times = [open_mpi(case), gloo(case), *ours]
            print(*(f"{1000 * each:11.4f}" for each in times), case, sep="\t", flush=True)


if __name__ == "__main__":
    main()
