"""The retry loop of an elastic job, which goes back to the newest commit when ranks change."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..._errors import HorovodInternalError
from ..._horovod.job import JOB, enter_generation
from ..._native import ErrorKind, RetryPolicy
from .._optim.join import join
from ._parts import reset_scalers
from ._state import HostsUpdatedInterrupt, ObjectState

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates a function whose first argument is the state, to run until it returns on all ranks.

    When a rank is lost or gained, the state goes back to the newest commit that any rank holds, the
    reset callbacks run, and the function starts again. A mismatch between ranks is not retried, and
    neither is an error that keeps coming back although no rank is lost. A rank whose function has
    returned counts as joined.
    """

    function = zlib.crc32(getattr(func, "__qualname__", type(func).__qualname__).encode())

    @functools.wraps(func)
    def attempts(state: ObjectState, *arguments: Any, **options: Any) -> T:
        JOB.set_work_done(False)
        policy, results = RetryPolicy(), list[T]()
        for attempt in itertools.count():
            try:
                comm = JOB.regroup() if attempt else None
            except HorovodInternalError as error:
                # The job is closed because another rank saw the final join complete, although that
                # join failed here. This rank's result therefore stands.
                if error._kind == ErrorKind.Closed and results:
                    break
                raise
            commits = state._own_commits
            try:
                if comm is None:
                    state._save()
                else:
                    enter_generation(comm)
                is_restored = state._choose_root(function, comm is not None)
                results.clear()
                if comm is not None:
                    reset_scalers()
                    state.restore()
                    state.on_reset()
                state._sync_with_root(is_restored)
                results.append(func(state, *arguments, **options))
                state._ledger.check_nothing_carried()
                join()
                break
            except HostsUpdatedInterrupt:
                policy.should_retry(JOB, None, "", has_committed=True)
            except HorovodInternalError as error:
                has_committed = state._own_commits > commits
                if not policy.should_retry(JOB, error._kind, str(error), has_committed):
                    raise
        JOB.set_work_done(True)
        return results[0]

    return attempts
