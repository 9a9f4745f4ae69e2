"""The exceptions that collectives raise. The extension module imports them from here."""

from __future__ import annotations

from ._native import ErrorKind


class HorovodInternalError(RuntimeError):
    """An operation has failed: ranks disagree, a rank is lost, or the job has been shut down."""

    __module__ = "ringfuse.torch"

    # An error that the program raises itself has no kind. Such an error asks an elastic job for a
    # recovery, as it does in Horovod.
    _kind: ErrorKind | None = None


class RefusedError(HorovodInternalError, ValueError):
    """The engine has refused this rank's own arguments.

    Horovod raises `ValueError` for some such arguments and `HorovodInternalError` for others, so
    a program may catch either.
    """

    _kind = ErrorKind.InvalidArgument


def program_error(message: str) -> HorovodInternalError:
    """An error that an elastic job does not recover from, because a retry would meet it again."""
    error = HorovodInternalError(message)
    error._kind = ErrorKind.Mismatch
    return error
