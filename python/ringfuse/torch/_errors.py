"""Which errors an elastic job recovers from."""

from .._native import HorovodInternalError


def failure(message: str) -> HorovodInternalError:
    """One that is the program's own, and would come again."""
    error = HorovodInternalError(message)
    vars(error)["_is_about_members"] = False
    return error


def is_about_members(error: HorovodInternalError) -> bool:
    """One that the program has raised itself asks for a recovery, as it does in Horovod."""
    return getattr(error, "_is_about_members", True)


def is_closed(error: HorovodInternalError) -> bool:
    return getattr(error, "_is_closed", False)
