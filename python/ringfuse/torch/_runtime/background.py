"""The threads that finish the calls for which no thread is waiting, and that complete futures.

A future's callbacks run on the thread that completes it, and may wait for another future. So before
a thread runs a task, it makes sure that another one is idle. One idle thread serves any number of
pending calls, and there are more threads only while tasks are running.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from ..._log import logger
from ..._native import Handle, TaskQueue

Task = Callable[[], object]

_MOST_IDLE_THREADS = 2
# At exit, a callback that has used no processor time for so many seconds is given up.
_BLOCKED_AT_EXIT = 5.0


class _ThreadClock:
    """Tells other threads whether the thread that has made it is still doing anything."""

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._seconds_used, self._changed_at = -1.0, 0.0

    def seconds_asleep(self) -> float:
        """How long the thread has used no processor time, as far as calls of this can tell."""
        # The thread may have just ended.
        with contextlib.suppress(OSError):
            if (used := time.clock_gettime(self._clock)) != self._seconds_used:
                self._seconds_used, self._changed_at = used, time.monotonic()
        return time.monotonic() - self._changed_at


class _Pool:
    """The lists are changed only in single steps, which the GIL makes atomic."""

    def __init__(self) -> None:
        self.queue = TaskQueue()
        self._threads: list[threading.Thread] = []
        # One item for each thread that is waiting for a task, or is about to.
        self._idle: list[None] = []
        self._busy: list[_ThreadClock] = []

    def keep_one_idle(self) -> None:
        if not self._idle:
            thread = threading.Thread(target=self._serve, name="ringfuse-tasks", daemon=True)
            self._threads.append(thread)
            self._idle.append(None)
            try:
                thread.start()
            except RuntimeError:
                self._idle.pop()
                raise

    def _serve(self) -> None:
        clock = _ThreadClock()
        while (task := self.queue.take()) is not None:
            self._busy.append(clock)
            self._idle.pop()
            try:
                self.keep_one_idle()
            except RuntimeError as error:
                logger.warning("a callback must not wait for a later future, since %s", error)
            try:
                task()
            except Exception:
                logger.exception("a background task of ringfuse has failed")
            del task
            if len(self._idle) >= _MOST_IDLE_THREADS:
                self._busy.remove(clock)
                self._threads.remove(threading.current_thread())
                return
            self._idle.append(None)
            self._busy.remove(clock)
        self._idle.pop()

    def stop(self) -> None:
        while any(thread.is_alive() for thread in self._threads):
            busy = list(self._busy)
            if not busy:
                self.queue.put(None)
            elif min(clock.seconds_asleep() for clock in busy) >= _BLOCKED_AT_EXIT:
                logger.warning("Python is exiting while a future's callback is blocked")
                return
            time.sleep(0.001)


_pool = _Pool()


def run(task: Task) -> None:
    _pool.keep_one_idle()
    _pool.queue.put(task)


def run_when_done(handle: Handle, task: Task, at_launch: bool, is_urgent: bool) -> None:
    """Runs a task that finishes the handle's operation, unless a thread is waiting to do that."""
    _pool.keep_one_idle()
    handle.notify(_pool.queue, task, at_launch, is_urgent)


def stop() -> None:
    """Lets the running callbacks return, and ends the threads.

    Python kills a thread that runs on after the exit handlers. Within PyTorch, that is a crash.
    """
    _pool.stop()
    _forget_threads()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget_threads)
