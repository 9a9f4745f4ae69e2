"""`ringfuse run` on several hosts, through OpenSSH. The command runs on node-a."""

import json
import os
import re
import signal
import sys

import pytest
from cluster import wait_until
from programs import RESTARTED_DDP, assert_healthy


def run(options, *program):
    return ["ringfuse", "run", *options.split(), *program]


def shell(options, script):
    return run(options, "sh", "-c", script)


def test_ranks_find_each_other_also_if_none_is_on_the_launchers_host(ssh):
    output = ssh.run(run("-H node-c:2,node-b:1", "ringfuse", "doctor"))
    assert_healthy(output, 3, 2)
    assert re.findall(r"rank \d: ([\w-]+)", output) == ["node-c", "node-c", "node-b"]


DESCRIBE = """
import json, os, socket, sys
print(json.dumps([socket.gethostname(), os.getcwd(), sys.argv[1:], dict(os.environ)]))
"""


def test_arguments_directory_and_environment_arrive_unchanged(ssh, tmp_path):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    (folder / "hosts").write_bytes(b"\xef\xbb\xbf# two\r\n\r\nnode-a slots=2\r\nnode-b:1 # one\r\n")
    odd = ["two words", "", "it's", '"$HOME"', "`id`; *", "a\nb", "\\", "-np", "é\udcff"]
    options = "--hostfile hosts -x SSH_MINE -x NEW=a=b"
    variables = {"ODD": odd[3] + odd[5], "CUDA_VISIBLE_DEVICES": "7", "SSH_MINE": "mine"}
    output = ssh.run(run(options, sys.executable, "-c", DESCRIBE, *odd), cwd=folder, **variables)
    lines = sorted(output.splitlines())
    ranks = [json.loads(line.removeprefix(f"[{rank}] ")) for rank, line in enumerate(lines)]
    assert [rank[:3] for rank in ranks] == [[f"node-{each}", str(folder), odd] for each in "aab"]

    def values(name):
        return [rank[3].get(name) for rank in ranks]

    assert values("RANK") == ["0", "1", "2"]
    assert values("ODD") == [variables["ODD"]] * 3
    assert (values("NEW"), values("SSH_MINE")) == (["a=b"] * 3, ["mine"] * 3)
    assert values("CUDA_VISIBLE_DEVICES") == ["7", "7", None]
    assert values("LOCAL_RANK") == values("HOROVOD_LOCAL_RANK") == ["0", "1", "0"]
    assert values("LOCAL_WORLD_SIZE") == ["2", "2", "1"]
    assert values("HOROVOD_CROSS_RANK") == ["0", "0", "1"]
    assert values("HOROVOD_CROSS_SIZE") == ["2", "1", "2"]
    assert values("MASTER_ADDR") == ["10.77.0.1"] * 3
    assert len(set(values("MASTER_PORT"))) == 1


def test_the_secret_is_new_in_each_job_and_on_no_command_line(ssh):
    secrets = set()
    for _ in range(2):
        job = ssh.start(shell("-H node-a,node-b", 'echo "secret $RINGFUSE_SECRET"; sleep 1000'))
        [secret] = {job.expect("secret").split()[-1] for _ in range(2)}
        assert len(secret) == 64 and ssh.processes("--agent") and not ssh.processes(secret)
        secrets.add(secret)
        ssh.kill("node-a", "ringfuse run", signal.SIGTERM)
        job.finish(143)
    assert len(secrets) == 2


def test_input_reaches_rank_0_and_all_output_comes_back_in_lines(ssh, tmp_path):
    (tmp_path / "input").write_text("".join(f"{number}\n" for number in range(100_000)))
    script = "cat; printf unfinished; echo error >&2"
    line = f"ringfuse run -H node-b,node-c --output-filename logs sh -c '{script}' <input 2>errors"
    lines = ssh.run(line, cwd=tmp_path).splitlines()
    expected = [*map(str, range(100_000)), "unfinished"]
    assert [line[4:] for line in lines if line.startswith("[0] ")] == expected
    assert [line for line in lines if not line.startswith("[0] ")] == ["[1] unfinished"]
    assert sorted((tmp_path / "errors").read_text().splitlines()) == ["[0] error", "[1] error"]
    assert (tmp_path / "logs/rank.0/stdout").read_text().splitlines() == expected
    assert (tmp_path / "logs/rank.1/stderr").read_text() == "error\n"


def test_a_closed_output_ends_the_job(ssh):
    assert ssh.run("ringfuse run -H node-b yes 2>/dev/null | head -n 1") == "[0] y\n"
    wait_until(lambda: not ssh.processes("yes"), "the rank has ended")


def test_signals_reach_every_host(ssh):
    traps = "trap 'echo saved' USR1; trap 'echo stopped; exit 0' TERM"
    script = f"{traps}; echo ready; while :; do sleep 1000 & wait; done"
    job = ssh.start(shell("-H node-a,node-b --grace 1h", script))
    for phrase, next_signal in ("ready", signal.SIGUSR1), ("saved", signal.SIGTERM):
        assert {job.expect(phrase), job.expect(phrase)} == {f"[0] {phrase}\n", f"[1] {phrase}\n"}
        ssh.kill("node-a", "ringfuse run", next_signal)
    assert job.finish().count("stopped") == 2


def test_ctrl_c_reaches_every_rank_once(ssh):
    script = "trap 'echo interrupted; exit 0' INT; echo ready; sleep 1000 & wait"
    terminal, end = os.openpty()
    command = ["setsid", "--ctty", "--wait", *shell("-H node-a,node-b --grace 1h", script)]
    job = ssh.start(command, stdin=end)
    job.expect("ready"), job.expect("ready")
    os.write(terminal, b"\x03")
    assert job.finish().count("interrupted") == 2
    os.close(terminal), os.close(end)


def test_ctrl_c_ends_the_grace_period_once_the_launcher_has_said_so(ssh):
    script = "trap '' INT; echo ready; sleep 1000"
    terminal, end = os.openpty()
    job = ssh.start(["setsid", "--ctty", "--wait", *shell("-H node-a,node-b", script)], stdin=end)
    job.expect("ready"), job.expect("ready")
    os.write(terminal, b"\x03")
    job.expect("ranks 0-1 are still running")
    os.write(terminal, b"\x03")
    job.finish(128 + signal.SIGKILL)
    os.close(terminal), os.close(end)


FAIL_LAST = """
import os, time
from ringfuse._native import CallOptions, Job, Settings
job = Job()
comm = job.start(Settings())
if comm.rank == 2:
    job.abort("has failed")
    time.sleep(0.2)
    os._exit(42)
comm.barrier(CallOptions(will_wait=True)).wait()
"""


def test_the_rank_that_caused_a_failure_is_named_with_its_host(ssh):
    output = ssh.run(run("-H node-a,node-b,node-c", sys.executable, "-c", FAIL_LAST), status=42)
    assert re.search(r"ringfuse: rank 2 \(node-c, pid \d+\) failed with exit status: 42", output)


@pytest.mark.parametrize(
    ("host", "victim"),
    [
        ("node-a", "ringfuse run"),
        ("node-a", "--supervise-for"),
        ("node-a", "BatchMode"),
        ("node-b", "root@notty"),
        ("node-b", "run --agent"),
        ("node-b", "--supervise-for"),
        ("node-b", "the cable"),
    ],
)
def test_nothing_is_left_on_any_host_when_a_process_or_the_network_dies(ssh, host, victim):
    script = "trap '' INT TERM HUP; (setsid sleep 1001 &); sleep 1001 & echo ready; wait"
    timeout = "3s" if victim == "the cable" else "never"
    command = shell("-H node-a,node-b,node-c --grace 100ms", script)
    job = ssh.start(command, RINGFUSE_PEER_TIMEOUT=timeout)
    for _ in range(3):
        job.expect("ready")
    try:
        ssh.set_link(host, "down") if victim == "the cable" else ssh.kill(host, victim)
        output = job.finish(status=None)
        # Each process of the job has one of these in its command line.
        left = ["sleep 1001", "--agent"]
        wait_until(lambda: not any(map(ssh.processes, left)), "all processes have ended")
    finally:
        ssh.set_link(host, "up")
    if host == "node-b" or victim == "BatchMode":
        assert re.search(r"the host node-b is lost: .*\. It had rank 1", output), output


def test_a_ddp_job_whose_rank_is_killed_starts_again_on_all_hosts(ssh, tmp_path):
    command = run("-H node-b,node-c --max-restarts 1", sys.executable, RESTARTED_DDP, "checkpoint")
    output = ssh.run(command, cwd=tmp_path)
    assert output.count("attempt 1 has gone from step 3 to the end") == 2, output
    assert "ringfuse: rank 1 (node-c, pid " in output, output


def test_after_a_lost_connection_all_ranks_start_again_with_a_new_secret_and_the_next_input(ssh):
    script = 'echo "secret $RINGFUSE_SECRET"; [ $RANK = 1 ] || { read line; echo "got $line"; }'
    reader, writer = os.pipe()
    job = ssh.start(shell("-H node-b,node-a --max-restarts 1", script), stdin=reader)
    first = job.expect("[0] secret")
    ssh.kill("node-b", "root@notty")
    job.expect("all ranks start again")
    assert job.expect("[0] secret") != first
    os.write(writer, b"a line\n")
    assert "[0] got a line" in job.finish()
    os.close(reader), os.close(writer)


def test_a_remote_command_in_the_users_configuration_is_not_run(ssh, tmp_path):
    (tmp_path / "config").write_text("RemoteCommand echo configured\nRequestTTY force\n")
    line = "ringfuse run -H node-b --remote-shell 'ssh -F config' hostname"
    assert ssh.run(line, cwd=tmp_path) == "[0] node-b\n"


def test_the_port_and_the_key_are_passed_on_and_a_login_script_may_print(ssh):
    (ssh.folder / "home/.ssh/rc").write_text("printf 'Welcome\\nto the cluster'")
    try:
        command = [*run("-H root@node-b -p 2222 -i"), ssh.folder / "other key", "sh", "-c"]
        options = ["--remote-shell", "ssh -v -o IdentitiesOnly=yes"]
        output = ssh.run([*command[:2], *options, *command[2:], "echo $SSH_CONNECTION"])
    finally:
        (ssh.folder / "home/.ssh/rc").unlink()
    assert re.search(r"\[0\] 10.77.0.1 \d+ 10.77.0.2 2222\n", output), output
    assert re.search("Server accepts key: .*other key", output), output
    assert "[root@node-b] Welcome\n" in output


def test_host_keys_are_checked_as_the_users_configuration_says(ssh):
    output = ssh.run(run("-H node-a,stranger", "echo", "started"), status=255)
    assert "[stranger] Host key verification failed" in output and "] started" not in output
    assert "cannot use the host stranger" in output and "`ssh stranger true`" in output
    config = ssh.folder / "home/.ssh/config"
    config.write_text("Host stranger\n  HostKeyAlias node-b\n")
    try:
        assert ssh.run(run("-H stranger", "hostname")) == "[0] node-b\n"
    finally:
        config.unlink()


@pytest.mark.parametrize(
    ("line", "status", "phrase"),
    [
        ("ringfuse run -H node-b -p 1 true", 255, "Connection refused"),
        ("ringfuse run -H node-b ./absent", 127, 'cannot start "./absent" on node-b'),
        ("ringfuse run -H node-b --remote-shell absent true", 255, 'cannot start "absent"'),
        ("ringfuse run -H node-b --remote-shell 'ssh -n' true", 255, "must pass it on"),
        ("ringfuse run -H node-b,node-c --network-interface ib0 true", 255, "has lo (127.0.0.1)"),
        (
            "ip link add only-a type bridge; cd /proc/sys/net/ipv4/conf/only-a; "
            "ringfuse run -H node-b true",
            255,
            "cannot change to the directory /proc/sys/net/ipv4/conf/only-a",
        ),
        (
            "ringfuse run -H node-b --start-timeout 1 --remote-shell 'sh -c \"sleep 999\"' true",
            255,
            "has not answered within the start timeout",
        ),
    ],
)
def test_a_host_that_cannot_be_used_is_explained(ssh, line, status, phrase):
    assert phrase in ssh.run(line, status)
