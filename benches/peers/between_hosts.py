"""Times 64 MiB collectives between hosts whose links carry 1 Gbit/s, beside Open MPI and Gloo.

usage: between_hosts.py RINGFUSE_COMMAND

The hosts are network namespaces, so this needs root. Run `compare` first, which installs the peers.
"""

import contextlib
import fcntl
import os
import queue
import re
import secrets
import shlex
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("PEERS_DIR", Path.home() / ".cache" / "ringfuse-peers"))
BYTES = 64 << 20
PREFIX = f"ringfuse-bench-{os.getpid()}-"
SHAPE = "root tbf rate 1gbit burst 256kb limit 16mb"
# The operation, the hosts, the ranks on each host, and the round trip in milliseconds.
CASES = [
    ("allreduce", 4, 1, 0),
    ("allreduce", 4, 2, 0),
    ("reducescatter", 4, 2, 0),
    ("allgather", 4, 2, 0),
    ("allreduce", 2, 1, 20),
    ("allreduce", 2, 2, 20),
]


def run(command: str) -> None:
    subprocess.run(shlex.split(command), check=True)


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


@contextlib.contextmanager
def network(hosts: int, round_trip: int) -> Iterator[None]:
    """Hosts on a switch or, if there is a round trip, two hosts at the ends of one long link."""
    switch, names = f"{PREFIX}switch", [PREFIX + address(host) for host in range(hosts)]
    with contextlib.ExitStack() as stack:
        for name in [switch, *names]:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
            run(f"ip -n {name} link set lo up")
        if round_trip:
            link = [sys.executable, __file__, "--link", str(round_trip), *names]
            relay = subprocess.Popen(["ip", "netns", "exec", switch, *link], stdout=subprocess.PIPE)
            stack.callback(relay.terminate)
            assert relay.stdout and relay.stdout.readline()
        else:
            run(f"ip -n {switch} link add switch up type bridge")
        for host, name in enumerate(names):
            if not round_trip:
                run(f"ip -n {switch} link add port{host} type veth peer eth0 netns {name}")
                run(f"ip -n {switch} link set port{host} master switch up")
                run(f"tc -n {switch} qdisc add dev port{host} {SHAPE}")
            run(f"ip -n {name} address add {address(host)}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
            run(f"tc -n {name} qdisc add dev eth0 {SHAPE}")
        yield


def long_link(round_trip: int, names: list[str]) -> None:
    """Passes packets between two TUN devices with a delay. Not every kernel has tc's netem."""
    ends = []
    for name in names:
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        # This is TUNSETIFF with the flags IFF_TUN and IFF_NO_PI.
        fcntl.ioctl(ends[-1], 0x400454CA, struct.pack("16sH22x", b"eth0", 0x1001))
        run(f"ip link set eth0 mtu 65000 netns {name}")

    def receive(end: int, packets: queue.Queue[tuple[float, bytes]]) -> None:
        while packet := os.read(end, 1 << 16):
            packets.put((time.monotonic() + round_trip / 2000, packet))

    def deliver(end: int, packets: queue.Queue[tuple[float, bytes]]) -> None:
        while True:
            due, packet = packets.get()
            time.sleep(max(0, due - time.monotonic()))
            # A device refuses packets until it is up.
            with contextlib.suppress(OSError):
                os.write(end, packet)

    for near, far in (ends, ends[::-1]):
        packets = queue.Queue[tuple[float, bytes]]()
        threading.Thread(target=receive, args=(near, packets)).start()
        threading.Thread(target=deliver, args=(far, packets)).start()
    print("ready", flush=True)


def seconds(commands: list[tuple[int, str]]) -> float:
    """Runs each command on its host. Returns the time that the first one prints."""
    processes = [
        subprocess.Popen(
            ["ip", "netns", "exec", PREFIX + address(host), "timeout", "300", "sh", "-c", command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        for host, command in commands
    ]
    outputs = [process.communicate()[0] for process in processes]
    figure = re.search(rf"(?m)^{BYTES} ([\d.]+)$", outputs[0])
    if not figure or any(process.returncode for process in processes):
        sys.exit(f"this has failed: {commands[0][1]}\n{outputs[0]}")
    return float(figure[1]) / 1e6


def open_mpi(op: str, hosts: int, local: int) -> float:
    """The better of Open MPI's own choice of algorithm and its ring."""
    program = f"{CACHE}/openmpi.bin" if op == "allreduce" else f"{CACHE}/openmpi.move {op}"
    slots = ",".join(f"{address(host)}:{local}" for host in range(hosts))
    with tempfile.TemporaryDirectory() as folder:
        # mpirun takes this for ssh. It tells hosts apart by their names.
        agent = Path(folder) / "agent"
        agent.write_text(
            "#!/bin/sh\nhost=$1; shift\n"
            f'exec ip netns exec {PREFIX}$host unshare -u sh -c "hostname host-${{host##*.}}; $*"\n'
        )
        agent.chmod(0o700)
        mpirun = (
            f"{CACHE}/openmpi/bin/mpirun --allow-run-as-root -H {slots} --bind-to none"
            f" --prtemca plm_ssh_agent {agent} --mca pml ob1 --mca btl self,sm,tcp"
            " --mca mpi_yield_when_idle 1"
        )
        return seconds([(0, f"{mpirun} {program} {BYTES}")])


def main() -> None:
    if sys.argv[1] == "--link":
        long_link(int(sys.argv[2]), sys.argv[3:])
        return
    print("operation", "hosts", "ranks on each", "round trip ms", sep="\t", end="\t")
    print("link s", "Open MPI s", "Gloo s", "ringfuse s", sep="\t", flush=True)
    for op, hosts, local, round_trip in CASES:
        size = hosts * local
        gloo = (
            f"WORLD_SIZE={size} MASTER_ADDR={address(0)} MASTER_PORT=29500 GLOO_SOCKET_IFNAME=eth0 "
            f"{CACHE}/torch/bin/python -W ignore {HERE}/torch_peers.py gloo {op} {BYTES}"
        )
        ours = (
            f"RINGFUSE_SIZE={size} RINGFUSE_COORDINATOR={address(0)}:29501 "
            f"RINGFUSE_SECRET={secrets.token_hex()} {sys.argv[1]} bench --plain --op {op} {BYTES}"
        )
        with network(hosts, round_trip):
            times = [open_mpi(op, hosts, local)] + [
                seconds([(rank // local, f"{name}={rank} {command}") for rank in range(size)])
                for name, command in [("RANK", gloo), ("RINGFUSE_RANK", ours)]
            ]
        # The time that a host's link needs for the fewest bytes that any algorithm must send.
        least = (2 if op == "allreduce" else 1) * (hosts - 1) / hosts * BYTES * 8 / 1e9
        figures = (f"{each:.3f}" for each in [least, *times])
        print(op, hosts, local, round_trip, *figures, sep="\t", flush=True)


if __name__ == "__main__":
    main()
