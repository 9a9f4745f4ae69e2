"""Starts a job for any front and leaves it, also when Python exits."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import site
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

from ._log import forward_warnings, logger
from ._native import (
    Communicator,
    Job,
    PreparedJob,
    Settings,
    close_at_exit,
    close_left_jobs,
    describe_error,
    end_python,
    exit_if_a_call_has_failed,
    forget_parent,
    offer_stacks,
    open_jobs,
)

os.register_at_fork(after_in_child=forget_parent)


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


class _MpiBootstrap:
    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def gather(self, own: bytes) -> bytes:
        return b"".join(self._comm.gather(own, root=0) or [])

    def broadcast(self, own: bytes) -> bytes:
        return self._comm.bcast(own, root=0)


def prepare_through_mpi(comm: Any) -> PreparedJob:
    """Lets the ranks of an mpi4py communicator find rank 0."""
    return PreparedJob.through(_MpiBootstrap(comm), comm.Get_rank(), comm.Get_size())


def start_job(
    job: Job, title: str, settings: Settings, prepared: PreparedJob | None, is_elastic: bool = False
) -> Communicator:
    """If the process already has a job, the name of the new job's timeline gets the title."""
    close_left_jobs()
    forward_warnings()
    _register_exit_handlers(os.getpid())
    offer_stacks(threading.get_ident(), _library_folders())
    timeline = settings.timeline or os.environ.get("RINGFUSE_TIMELINE", "").strip()
    if timeline and open_jobs():
        path = Path(timeline)
        settings.timeline = path.with_suffix(f".{title}{path.suffix}")
    comm = job.start_elastic(settings) if is_elastic else job.start(settings, prepared)
    close_at_exit()
    return comm


def error_in_flight() -> BaseException | None:
    """The exception that a caller's `finally` or `except` block is running for."""
    error = sys.exc_info()[1]
    return None if isinstance(error, SystemExit) and not error.code else error


def _library_folders() -> list[str]:
    """The folders that a report skips when it looks for a line of the user's program."""
    files = [getattr(sys.modules.get(name), "__file__", None) for name in ("ringfuse", "torch")]
    packages = [Path(file).parent for file in files if file]
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*map(str, packages), *folders]


@functools.cache
def _register_exit_handlers(pid: int) -> None:
    def abort_after(error: BaseException | None) -> None:
        if error is not None and os.getpid() == pid:
            for job in open_jobs():
                job.abort(describe_error(error))

    def end_threads(error: BaseException | None) -> None:
        if os.getpid() == pid and not end_python(has_failed=error is not None):
            logger.warning("Python is exiting while a future's callback is blocked")

    def end_child() -> None:
        error = error_in_flight()
        abort_after(error)
        if error is None:
            # The child would wait for its threads only after this, and they may need the job.
            threading._shutdown()  # type: ignore[attr-defined]
        end_threads(error)
        if error is None:
            for job in open_jobs():
                job.leave_at_exit()
            exit_if_a_call_has_failed()

    class AfterExitHandlers:
        """Python frees the arguments of its exit handlers when it has run all of them."""

        def __del__(self) -> None:
            end_threads(_uncaught_error())

    atexit.register(lambda _: abort_after(_uncaught_error()), AfterExitHandlers())
    atexit.register(close_at_exit)
    # A child of `multiprocessing` may end with `os._exit`, which runs no exit handlers.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, end_child, exitpriority=0)


def _uncaught_error() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
