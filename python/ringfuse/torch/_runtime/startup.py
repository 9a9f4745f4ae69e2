"""Starts a job, for `hvd.init` or for the backend of torch.distributed, and ends it at exit."""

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

import torch

from ..._log import forward_warnings
from ..._native import Communicator, Job, close_at_exit, offer_stacks, open_jobs
from .guard import describe_error


def start_job(job: Job, title: str, settings: dict[str, object], is_elastic: bool) -> Communicator:
    """If the process already has a job, the name of the new job's timeline gets the title."""
    forward_warnings()
    _register_exit_handlers(os.getpid())
    offer_stacks(threading.get_ident(), _library_folders())
    timeline = settings.get("timeline") or os.environ.get("RINGFUSE_TIMELINE", "").strip()
    if timeline and open_jobs():
        path = Path(str(timeline))
        settings = {**settings, "timeline": path.with_suffix(f".{title}{path.suffix}")}
    return job.start(settings, is_elastic)


def _library_folders() -> list[str]:
    """The folders that a report skips when it looks for a line of the user's program."""
    packages = [Path(__file__).parents[2], Path(torch.__file__).parent]
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # `faulthandler` writes a path with these escapes.
    return [f"{it}/".encode("ascii", "backslashreplace").decode() for it in (*packages, *folders)]


@functools.cache
def _register_exit_handlers(_pid: int) -> None:
    def abort_after_exception() -> None:
        error = getattr(sys, "last_value", None)
        if error is not None and not hasattr(sys, "ps1"):
            for job in open_jobs():
                job.abort(describe_error(error))

    def close_unless_failing() -> None:
        if sys.exc_info()[1] is None:
            for job in open_jobs():
                job.close()

    atexit.register(abort_after_exception)
    atexit.register(close_at_exit)
    # A child of `multiprocessing` may end with `os._exit`, which runs no exit handlers.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, close_unless_failing, exitpriority=0)
