"""`ringfuse.run`, which calls a function on each rank of a new job on this host."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ._errors import HorovodInternalError

T = TypeVar("T")


class RankTraceback(Exception):
    """The cause of an exception from `run`. Its message is the failed rank's traceback."""


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    use_gloo: object = None,
    use_mpi: object = None,
    verbose: object = None,
) -> list[T]:
    """Calls `func(*args, **kwargs)` in `num_proc` new processes, and returns the results by rank.

    The function calls `hvd.init()` itself. It travels by cloudpickle, as do its arguments and its
    result. If a rank fails, the job ends, and this raises the exception that came first.

    The last four parameters are those of `horovod.run`. `np` is the old name of `num_proc`, and the
    others have no effect.
    """
    ranks = num_proc if np is None else np
    if not isinstance(ranks, int) or ranks < 1:
        raise ValueError(f"num_proc must be a whole number of at least 1, not {ranks!r}")
    call = cloudpickle.dumps((func, args, kwargs or {}))
    with tempfile.TemporaryDirectory(prefix="ringfuse-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((sys.path, call)))
        launcher = [sys.executable, "-m", "ringfuse", "run", "-n", str(ranks), "--"]
        program = [sys.executable, "-c", f"import {__name__} as it; it.run_rank({name!r})"]
        status = subprocess.run([*launcher, *program]).returncode
        _raise_first_failure(folder)
        results = [folder / f"result.{rank}" for rank in range(ranks)]
        if status or not all(path.exists() for path in results):
            raise RuntimeError(
                f"a rank has ended with no result and no exception. The status is {status}"
            )
        return [pickle.loads(path.read_bytes()) for path in results]


def _raise_first_failure(folder: Path) -> None:
    failures = [pickle.loads(path.read_bytes()) for path in folder.glob("failure.*")]
    if failures:
        _, _, rank, text, data = min(failures)
        try:
            error = pickle.loads(data)
        except Exception:
            error = RuntimeError(f"rank {rank} has failed with {text.splitlines()[-1]}")
        raise error from RankTraceback(f"on rank {rank}:\n{text}")


def run_rank(folder: str) -> None:
    """The program of each rank."""
    rank = int(os.environ["RINGFUSE_RANK"])

    def write(name: str, data: bytes) -> None:
        # The launcher may kill this process at any moment, and must not leave half a file.
        partial = Path(folder, f"partial.{rank}")
        partial.write_bytes(data)
        partial.rename(Path(folder, f"{name}.{rank}"))

    try:
        sys.path[:], call = pickle.loads(Path(folder, "call").read_bytes())
        func, args, kwargs = pickle.loads(call)
        write("result", cloudpickle.dumps(func(*args, **kwargs)))
    except Exception as error:
        # A rank can fail because of another rank before that one has got here.
        is_consequence, now = type(error) is HorovodInternalError, time.monotonic()
        try:
            data = cloudpickle.dumps(error)
        except Exception:
            data = b""
        write("failure", pickle.dumps((is_consequence, now, rank, traceback.format_exc(), data)))
        raise
