"""The loop that returns to the newest commit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from ..._native import HorovodInternalError, Job
from .._blocking import join
from .._errors import is_about_members, is_closed
from .._job import enter_generation
from .._process_sets import added
from ._state import HostsUpdatedInterrupt, ObjectState

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorates a function whose first argument is the state, to run until it returns on all ranks.

    When a rank is lost or gained, the state goes back to the newest commit that any rank holds, the
    reset callbacks run, and the function starts again. A mismatch between ranks is not retried. A
    rank whose function has returned counts as joined.
    """

    @functools.wraps(func)
    def attempts(state: ObjectState, *arguments: Any, **options: Any) -> T:
        Job.set_work_done(False)
        state.save()
        optimizers = {each: dict(each._optimizers) for each in added.values()}
        results: list[T] = []
        for attempt in itertools.count():
            try:
                native = Job.regroup() if attempt else None
            except HorovodInternalError as error:
                # Another rank has seen all finish, though this one has not.
                if is_closed(error) and results:
                    break
                raise
            try:
                if native is not None:
                    enter_generation(native)
                state._find_newest()
                results.clear()
                if native is not None:
                    # Newcomers know nothing of the optimizers that earlier attempts have made.
                    for process_set in added.values():
                        process_set._optimizers = dict(optimizers.get(process_set, {}))
                    state.restore()
                    state.on_reset()
                state._take_newest()
                results.append(func(state, *arguments, **options))
                join()
                break
            except HostsUpdatedInterrupt:
                pass
            except HorovodInternalError as error:
                if Job.generation() is None or not is_about_members(error):
                    raise
        Job.set_work_done(True)
        return results[0]

    return attempts
