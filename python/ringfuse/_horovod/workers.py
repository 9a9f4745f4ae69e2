"""Tells a rank's worker processes, such as those of a DataLoader, which rank they work for.

A forked worker inherits that knowledge. A worker that was started by spawn or forkserver imports
the main script afresh, and would otherwise try to become the same rank a second time.
"""

from __future__ import annotations

import ctypes
import functools
import json
import multiprocessing
import os
import sys
from typing import Any, NoReturn

from .._errors import program_error
from .._native import Communicator

# The variable names a file, and does not hold the place itself. A fork server keeps its environment
# for good, whereas the place changes when an elastic job regroups.
_VARIABLE = "_RINGFUSE_PLACE_FILE"


class ParentsPlace:
    """Stands in for a communicator in a worker. It answers questions, and refuses collectives."""

    def __init__(self, rank: int, hosts: list[int]) -> None:
        self.rank, self.hosts, self.size = rank, hosts, len(hosts)

    def __getattr__(self, _: str) -> NoReturn:
        raise program_error(
            f"this process is a worker of rank {self.rank}, and cannot take part in collectives. "
            'If the script calls them at its top level, move them under `if __name__ == "__main__"`'
        )


def publish(comm: Communicator | None) -> None:
    """Records this process's place in its job, or that it has none."""
    file = _file(os.getpid())
    os.ftruncate(file, 0)
    if comm is not None:
        os.pwrite(file, json.dumps([comm.rank, comm.hosts]).encode(), 0)
        os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{file}"


@functools.cache
def _file(pid: int) -> int:
    # conda's builds of Python lack `os.memfd_create`. The flag 1 closes the file on exec.
    return ctypes.CDLL(None).memfd_create(f"ringfuse place of {pid}".encode(), 1)


def is_worker() -> bool:
    """Whether this process is a DataLoader's worker, or a child that is importing the main script.

    Any other child of `multiprocessing` that calls `init` wants to be a rank itself.
    """
    is_importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    loaders = sys.modules.get("torch.utils.data")
    return is_importing or (loaders is not None and loaders.get_worker_info() is not None)


def parents_place() -> Any:
    """The `ParentsPlace` of the rank that has started this worker, or None if no rank has."""
    try:
        with open(os.environ[_VARIABLE]) as file:
            return ParentsPlace(*json.load(file))
    except (KeyError, OSError, ValueError):
        return None
