"""The exceptions of the backend, which are of the classes that PyTorch's own backends raise."""

from __future__ import annotations

import torch.distributed as dist

from ..._errors import HorovodInternalError, RefusedError
from ..._native import ErrorKind


class ArgumentError(dist.DistBackendError, ValueError):
    """This rank's own arguments have been refused. Gloo raises either of the two base classes."""


class GroupError(dist.DistBackendError):
    """The call has failed through no fault of its own: a rank, its group or its job has ended."""


class GroupTimeoutError(GroupError):
    """A call has outlasted its timeout, which has ended its group."""


_CLASSES = {
    ErrorKind.InvalidArgument: dist.DistBackendError,
    ErrorKind.Mismatch: dist.DistBackendError,
    ErrorKind.Stalled: GroupTimeoutError,
}


def translated(error: HorovodInternalError) -> Exception:
    if isinstance(error, RefusedError):
        return ArgumentError(str(error))
    return _CLASSES.get(error._kind or ErrorKind.System, GroupError)(str(error))


class Told:
    """What the program has been told of one job, which decides how the rank leaves it."""

    # Whether it has had a `GroupError`. Its other calls have then probably had one too.
    has_group_error = False
    # The error of its latest wait, if that has timed out.
    timeout: BaseException | None = None

    def translate(self, error: HorovodInternalError) -> Exception:
        """The exception that the program is about to get."""
        ours = translated(error)
        self.has_group_error |= isinstance(ours, GroupError)
        self.timeout = ours if isinstance(ours, GroupTimeoutError) else None
        return ours
