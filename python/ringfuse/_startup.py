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
from collections.abc import Callable
from pathlib import Path

from ._log import forward_warnings, logger
from ._native import (
    Communicator,
    Job,
    PreparedJob,
    Settings,
    close_at_exit,
    describe_error,
    exit_if_a_call_has_failed,
    forget_calls,
    offer_stacks,
    open_jobs,
    stop_allocators,
    stop_completer,
)

# How long a rank that has left after an error lets the others finish, if it cannot stay for good.
GRACE_SECONDS = 2.0
# The jobs that this rank has left after an error, and that are still open.
_left_jobs: list[Job] = []
# When Python exits, the first of these run before the background threads end, and the others after.
before_exit: list[Callable[[], None]] = []
exit_checks: list[Callable[[], None]] = []

os.register_at_fork(after_in_child=forget_calls)


def start_job(
    job: Job, title: str, settings: Settings, prepared: PreparedJob | None, is_elastic: bool = False
) -> Communicator:
    """If the process already has a job, the name of the new job's timeline gets the title."""
    while _left_jobs:
        _left_jobs.pop().close(GRACE_SECONDS)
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


def leave_job(job: Job, error: BaseException | None) -> None:
    """After an error this waits for nobody, and the ranks that need this one are told the error."""
    if error is None:
        job.close()
    else:
        _left_jobs.append(job.leave(describe_error(error)))


def error_in_flight() -> BaseException | None:
    """The exception that a caller's `finally` or `except` block is running for."""
    error = sys.exc_info()[1]
    return None if isinstance(error, SystemExit) and not error.code else error


def _library_folders() -> list[str]:
    """The folders that a report skips when it looks for a line of the user's program."""
    files = [getattr(sys.modules.get(name), "__file__", None) for name in ("ringfuse", "torch")]
    packages = [Path(file).parent for file in files if file]
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # `faulthandler` writes a path with these escapes.
    return [f"{it}/".encode("ascii", "backslashreplace").decode() for it in (*packages, *folders)]


@functools.cache
def _register_exit_handlers(pid: int) -> None:
    def abort_after(error: BaseException | None) -> None:
        if error is not None and os.getpid() == pid:
            for job in open_jobs():
                job.abort(describe_error(error))

    def end_python(error: BaseException | None) -> None:
        if os.getpid() == pid:
            for prepare in before_exit:
                prepare()
            if not stop_completer():
                logger.warning("Python is exiting while a future's callback is blocked")
            stop_allocators()
            for check in exit_checks if error is None else []:
                check()

    def end_child() -> None:
        error = error_in_flight()
        abort_after(error)
        if error is None:
            # The child would wait for its threads only after this, and they may need the job.
            threading._shutdown()  # type: ignore[attr-defined]
        end_python(error)
        if error is None:
            for job in open_jobs():
                job.close()
            exit_if_a_call_has_failed()

    class AfterExitHandlers:
        """Python frees the arguments of its exit handlers when it has run all of them."""

        def __del__(self) -> None:
            end_python(_uncaught_error())

    atexit.register(lambda _: abort_after(_uncaught_error()), AfterExitHandlers())
    atexit.register(close_at_exit)
    # A child of `multiprocessing` may end with `os._exit`, which runs no exit handlers.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, end_child, exitpriority=0)


def _uncaught_error() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
