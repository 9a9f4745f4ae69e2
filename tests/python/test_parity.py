"""The same script gives the same results with ringfuse and with Horovod.

Horovod needs an old PyTorch, so both run on the interpreter that TEST_HOROVOD_PYTHON names.
"""

import json
import shutil
from pathlib import Path

from launching import HERE, finish, start


def results(python, variables, library):
    # An environment that has its own MPI must also use its own launcher.
    mpiexec = shutil.which("mpiexec", path=Path(python).parent) or "mpirun.mpich"
    command = [mpiexec, "-hosts", "127.0.0.1", "-np", 3, python, HERE / "parity.py", library]
    output = finish(start(command, HOROVOD_DYNAMIC_PROCESS_SETS="1", **variables))
    return json.loads(output.split("RESULTS ")[1].splitlines()[0])


def differ(ours, theirs):
    """Our exception may be a subclass of Horovod's, since a program still catches it then."""
    if all(isinstance(each, dict) and "raises" in each for each in (ours, theirs)):
        return theirs["raises"][0] not in ours["raises"]
    return ours != theirs


def test_operations_gradients_and_errors_are_horovods(oldest):
    both = [results(*oldest, library) for library in ("ringfuse", "horovod")]
    for ours, theirs in zip(*both):
        assert len(ours) > 100
        assert {
            key: (ours[key], theirs[key]) for key in theirs if differ(ours[key], theirs[key])
        } == {}
