"""Starting jobs of Python processes, with a deadline."""

import inspect
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

DEADLINE = 240
HERE = Path(__file__).parent
RINGFUSE = [sys.executable, "-m", "ringfuse"]
PRELUDE = "import os, sys, time, signal\nimport pytest, torch\nimport ringfuse.torch as hvd\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def program(body):
    """The command that runs a function of no arguments, which sees only the prelude's names."""
    source = textwrap.dedent(inspect.getsource(body))
    return [sys.executable, "-c", f"{PRELUDE}{source}\n{body.__name__}()"]


def start(command, **variables):
    return subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=DEADLINE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"the job hangs:\n{process.communicate()[0]}") from None
    assert process.returncode == status, output
    return output


def run(ranks, command, options="", status=0, **variables):
    """The output of all ranks under `ringfuse run`."""
    command = program(command) if callable(command) else command
    launcher = [*RINGFUSE, "run", "-np", ranks, *options.split()]
    return finish(start([*launcher, *command], **variables), status)


def run_tests(ranks, *files, python=sys.executable, **variables):
    """Runs files of one folder's tests as all ranks of a job. Returns why any test was skipped."""
    options = ["-xq", "-rfEs", "-p", "no:cacheprovider", "--confcutdir", files[0].parent]
    output = run(ranks, [python, "-m", "pytest", *options, *files], **variables)
    assert len(re.findall(r"\d+ passed", output)) == ranks, output
    skips = set(re.findall(r"SKIPPED \[\d+\] \S+ (.*)", output))
    assert bool(skips) == bool(re.search(r"\d+ skipped", output)), output
    return skips
