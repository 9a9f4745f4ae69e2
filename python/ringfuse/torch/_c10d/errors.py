"""The exceptions of the backend, which are of the classes that PyTorch's own backends raise."""

from __future__ import annotations

import torch.distributed as dist

from ..._errors import HorovodInternalError, RefusedError


class ArgumentError(dist.DistBackendError, ValueError):
    """This rank's own arguments have been refused. Gloo raises either of the two base classes."""


class GroupError(dist.DistBackendError):
    """The call has failed through no fault of its own: a rank, its group or its job has ended."""


class GroupTimeoutError(GroupError):
    """A call has outlasted its timeout, which has ended its group."""


_CLASSES = {
    "InvalidArgument": dist.DistBackendError,
    "Mismatch": dist.DistBackendError,
    "Stalled": GroupTimeoutError,
}


def translated(error: BaseException) -> BaseException:
    if isinstance(error, RefusedError):
        return ArgumentError(str(error))
    if isinstance(error, HorovodInternalError):
        return _CLASSES.get(error._kind or "", GroupError)(str(error))
    return error


class Told:
    """What the program has been told of one job, which decides how the rank leaves it."""

    # Whether it has had a `GroupError`. Its other calls have then probably had one too.
    has_group_error = False
    # The error of its latest wait, if that has timed out.
    timeout: BaseException | None = None

    def note(self, error: BaseException | None) -> None:
        self.has_group_error |= isinstance(error, GroupError)
        self.timeout = error if isinstance(error, GroupTimeoutError) else None
