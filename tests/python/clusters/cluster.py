"""A cluster on one machine, with real daemons.

Each host has its own network namespace and host name. The hosts share all files, as they would
over NFS. The whole cluster has a PID namespace, so nothing in it outlives the test. It also has its
own view of /etc, /run and root's home, so it neither reads nor changes the machine's ssh or Slurm.
"""

import os
import shlex
import signal
import subprocess
import threading
import time
from pathlib import Path

DEADLINE = 240
HOSTS = ["node-a", "node-b", "node-c"]

# The first process of the PID namespace. It ends, and so ends all others, when its input closes.
INIT = r"""
set -eu
folder=$1 daemons=$2
shift 2
mount -t overlay -o "lowerdir=$daemons/usr:/usr" overlay /usr
mount -t overlay -o "lowerdir=$folder/etc:/etc" overlay /etc
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/sshd /run/munge
ip link add switch up type bridge
number=0
for host; do
    number=$((number + 1))
    ip netns add $host
    ip link add port$number up master switch type veth peer name eth0 netns $host
    ip -netns $host -batch - <<END
link set lo up
link add docker0 up type bridge
address add 172.17.0.1/16 dev docker0
link set eth0 up
address add 10.77.0.$number/24 dev eth0
END
    touch /run/$host
    unshare --uts=/run/$host hostname $host
done
echo ready
read -r _
"""

SSHD_CONFIG = """
HostKey /etc/ssh/test_key
AuthorizedKeysFile /etc/ssh/authorized
StrictModes no
UsePAM no
PasswordAuthentication no
PidFile none
KexAlgorithms curve25519-sha256
Port 22
Port 2222
"""

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=node-a
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
TmpFS=/run/slurmd-%n
ReturnToService=2
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=node-a CPUs=4
NodeName=node-b CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Job:
    """A process whose output the test reads while it runs."""

    def __init__(self, command, **options):
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
        self.lines, self._unread, self._has_ended = [], 0, False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            with self._changed:
                self.lines.append(line.decode(errors="replace"))
                self._changed.notify()
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    @property
    def output(self):
        return "".join(self.lines)

    def expect(self, phrase):
        """Reads up to the next line that contains the phrase, and returns that line."""
        deadline = time.monotonic() + DEADLINE
        with self._changed:
            while True:
                while self._unread < len(self.lines):
                    self._unread += 1
                    if phrase in self.lines[self._unread - 1]:
                        return self.lines[self._unread - 1]
                is_open = not self._has_ended and time.monotonic() < deadline
                assert is_open, f"{phrase!r} is missing from:\n{self.output}"
                self._changed.wait(1)

    def finish(self, status=0):
        """Waits for the end of the output, and returns it. A status of None means any failure."""
        with self._changed:
            has_ended = self._changed.wait_for(lambda: self._has_ended, DEADLINE)
        assert has_ended, f"the job hangs:\n{self.output}"
        actual = self.process.wait()
        assert actual != 0 if status is None else actual == status, f"{actual}\n{self.output}"
        return self.output


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.05)


def _start_time(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]), pid


class Cluster:
    def __init__(self, folder, daemons, environment):
        self.folder, self.environment = folder, {**environment, "HOME": str(folder / "home")}
        self._write_files()
        namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc"]
        init = ["bash", "-c", INIT, "init", folder, daemons, *HOSTS]
        self._init = Job([*namespaces, "--kill-child", *init], stdin=subprocess.PIPE)
        self._init.expect("ready")
        self._pid = self._init.process.pid

    def _write_files(self):
        etc, home = self.folder / "etc", self.folder / "home"
        for folder in etc / "ssh", etc / "slurm", home / ".ssh":
            folder.mkdir(parents=True)
        keys = [etc / "ssh/test_key", home / ".ssh/id_ed25519", self.folder / "other key"]
        for key in keys:
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        host_key, *user_keys = [Path(f"{key}.pub").read_text() for key in keys]
        names = "".join(f"10.77.0.{1 + index} {host}\n" for index, host in enumerate(HOSTS))
        files = {
            etc / "hosts": f"127.0.0.1 localhost\n{names}10.77.0.2 stranger\n",
            etc / "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            etc / "passwd": f"root:*:0:0::{home}:/bin/sh\nsshd:*:99:99::/run/sshd:/bin/false\n",
            etc / "ssh/ssh_config": "KexAlgorithms curve25519-sha256\n",
            etc / "ssh/sshd_config": SSHD_CONFIG,
            etc / "ssh/authorized": "".join(user_keys),
            etc / "slurm/slurm.conf": SLURM_CONFIG,
            home / ".ssh/known_hosts": f"node-*,[node-*]:2222 {host_key}",
        }
        for path, text in files.items():
            path.write_text(text)

    def close(self):
        self._init.process.stdin.close()
        self._init.process.wait(DEADLINE)

    def start(self, command, host="node-a", cwd=None, stdin=subprocess.DEVNULL, **variables):
        """Starts a command, which is a list or a line for the shell, on a host."""
        command = ["bash", "-c", command] if isinstance(command, str) else command
        outer = [
            f"--mount=/proc/{self._pid}/ns/mnt",
            f"--pid=/proc/{self._pid}/ns/pid_for_children",
        ]
        inner = [f"--net=/run/netns/{host}", f"--uts=/run/{host}"]
        change = ["env", "-C", cwd or self.folder]
        line = ["nsenter", *outer, "nsenter", *inner, *change, *command]
        environment = {**self.environment, **{name: str(it) for name, it in variables.items()}}
        return Job(list(map(str, line)), env=environment, stdin=stdin, start_new_session=True)

    def run(self, command, status=0, **options):
        return self.start(command, **options).finish(status)

    def start_sshd(self):
        for daemon in [self.start(["/usr/sbin/sshd", "-D", "-e"], host) for host in HOSTS]:
            for _port_and_family in range(4):
                daemon.expect("Server listening")

    def start_slurm(self):
        key = "/run/munge/key"
        self.run(f"/usr/sbin/mungekey --create --keyfile {key} && mkdir /run/slurm-state")
        files = f"--key-file {key} --seed-file /run/munge/seed --log-file /run/munge/log"
        self.run(f"/usr/sbin/munged --force {files}")
        daemons = [self.start(["/usr/sbin/slurmctld", "-D"])]
        daemons[0].expect("Running as primary")
        daemons += [self.start(["/usr/sbin/slurmd", "-D"], host) for host in HOSTS[:2]]

        def are_idle():
            assert all(each.process.poll() is None for each in daemons), [d.output for d in daemons]
            return self.run("sinfo --noheader --format '%t %D'") == "idle 2\n"

        wait_until(are_idle, "Slurm has two idle nodes")

    def processes(self, marker):
        """The host, the pid as the test sees it, and the command line of each process of the
        cluster that has `marker` in its command line."""
        ours = os.readlink(f"/proc/{self._pid}/ns/pid_for_children")
        root = f"/proc/{self._pid}/root"
        hosts = {os.stat(f"{root}/run/netns/{host}").st_ino: host for host in HOSTS}
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if os.readlink(folder / "ns/pid") == ours:
                    words = (folder / "cmdline").read_text(errors="replace").split("\0")[:-1]
                    host = hosts.get((folder / "ns/net").stat().st_ino)
                    found.append((host, int(folder.name), shlex.join(words)))
            except OSError:
                pass  # The process has ended.
        return [process for process in found if marker in process[2]]

    def kill(self, host, marker, number=signal.SIGKILL):
        """Signals the cluster's oldest such process on a host."""
        found = [pid for where, pid, _ in self.processes(marker) if where == host]
        os.kill(min(found, key=_start_time), number)

    def set_link(self, host, state):
        """Plugs a host's cable in ("up") or pulls it ("down"), at the switch."""
        link = ["ip", "link", "set", f"port{1 + HOSTS.index(host)}", state]
        subprocess.run(["nsenter", f"--net=/proc/{self._pid}/ns/net", *link], check=True)
