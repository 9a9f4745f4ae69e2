"""What the user learns about a Python job that is slow or stuck."""

import json
import re
import signal
import subprocess
import sys
import threading

import pytest
from launching import DEADLINE, RINGFUSE, finish, run, start

SCRIPT = """\
import ctypes, queue, sys, time, torch
import ringfuse.torch as hvd

def load_batch():
    {hang}

hvd.init()
for step in range(30):
    time.sleep(0.08 if hvd.rank() == 1 else 0)
    if step == 20 and hvd.rank() == 2:
        load_batch()
    hvd.allreduce(torch.ones(100), name="gradient")
"""
# A call through `PyDLL` keeps the GIL.
KEEPS_GIL = "ctypes.PyDLL(None).sleep(1000)"


@pytest.fixture
def script(tmp_path):
    def write(hang):
        path = tmp_path / "train.py"
        path.write_text(SCRIPT.format(hang=hang))
        return path

    return write


def status(*arguments):
    return subprocess.check_output([*RINGFUSE, "status", *arguments], text=True, timeout=DEADLINE)


def test_the_status_alone_shows_the_slow_rank_the_hung_rank_and_its_line(script):
    path = script("time.sleep(1000)")
    job = start([*RINGFUSE, "run", "-n", 3, sys.executable, path], RINGFUSE_STALL_WARNING="3s")
    deadline = threading.Timer(DEADLINE, job.kill)
    deadline.start()
    try:
        assert any("[0] ringfuse: warning: ranks 0-1 have waited" in line for line in job.stdout)
        jobs = json.loads(status("--json"))["jobs"]
        [ours] = [it["id"] for it in jobs if str(path) in it["command"]]
        text, stacks = status(ours), status(ours, "--stacks")
    finally:
        deadline.cancel()
        job.terminate()
    finish(job, 128 + signal.SIGTERM)
    assert re.match(r'ranks 0-1 have waited .* for rank 2 .* allreduce "allreduce.gradient"', text)
    assert f"Rank 2 is at {path}:5 in load_batch." in text, text
    assert re.search(r"rank 1 \(.*\) is the slowest: the others wait \d+ ms for it in each", text)
    assert "Stacks of ranks 0-1:" in stacks and f"{path}:12 in <module>" in stacks, stacks
    assert "Stacks of rank 2:" in stacks and f"{path}:11 in <module>" in stacks, stacks


def test_a_stall_report_has_the_users_line_and_the_hung_rank_prints_its_stacks_once(script):
    path = script("queue.Queue().get()")
    times = {"RINGFUSE_STALL_WARNING": "1s", "RINGFUSE_STALL_TIMEOUT": "4s"}
    output = run(3, [sys.executable, path], status=1, **times)
    assert f"[0]   Rank 2 is at {path}:5 in load_batch." in output, output
    assert output.count("[2] ringfuse: warning: other ranks are waiting for rank 2") == 1, output
    assert re.search(r"\[2\]     .*/queue.py:\d+ in get", output), output
    assert "ringfuse: rank 2 hung" in output and "join()" not in output, output


def test_the_frames_of_a_rank_that_keeps_the_gil_are_not_read(script):
    times = {"RINGFUSE_STALL_WARNING": "1s", "RINGFUSE_STALL_TIMEOUT": "3s"}
    output = run(3, [sys.executable, script(KEEPS_GIL)], status=1, **times)
    assert "Rank 2 is at an unknown line, because a thread keeps the GIL." in output, output
    assert "in load_batch" not in output and "ringfuse: rank 2 hung" in output, output
