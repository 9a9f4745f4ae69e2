"""Where Horovod is installed: the same script gives the same results with both."""

import json
import sys
from pathlib import Path

import pytest
from launching import HERE, finish, start


def results(library):
    mpiexec = [Path(sys.executable).parent / "mpiexec", "-hosts", "127.0.0.1", "-np", 3]
    command = [*mpiexec, sys.executable, HERE / "parity.py", library]
    output = finish(start(command, HOROVOD_DYNAMIC_PROCESS_SETS="1"))
    return json.loads(output.split("RESULTS ")[1].splitlines()[0])


@pytest.mark.filterwarnings("ignore")
def test_operations_gradients_and_errors_are_horovods():
    pytest.importorskip("horovod.torch")
    for ours, theirs in zip(results("ringfuse"), results("horovod")):
        assert len(ours) > 100
        assert {key: (ours[key], theirs[key]) for key in theirs if ours[key] != theirs[key]} == {}
