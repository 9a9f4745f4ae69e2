"""A process set's communicator, and the names of its operations."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from .._native import Communicator

if TYPE_CHECKING:
    from ._handles import Operation

_NAME_BYTES = 960


class Group:
    """It exists only on the set's members, and only for one run of `init` or one generation."""

    def __init__(self, comm: Communicator, ranks: list[int]) -> None:
        self.comm, self.ranks = comm, ranks
        self.rank, self.size, self.hosts = comm.rank(), len(ranks), comm.hosts()
        self.in_flight: dict[str, Operation] = {}
        self._joins = -1
        self.realign()

    def realign(self) -> None:
        """Starts counting anew after a join, during which the ranks' counts have drifted apart."""
        self._joins += 1
        self._unnamed = itertools.count()

    def take_name(self, operation: str, name: str | None) -> str:
        """Unnamed calls of all kinds share one count, so ranks that disagree get an error."""
        if name is None:
            return f"#{self._joins}.{next(self._unnamed)}"
        full = f"{operation}.{name}"
        if len(full.encode()) > _NAME_BYTES:
            raise ValueError(f"{operation} {full[:40]!r}...: a name may have {_NAME_BYTES} bytes")
        earlier = self.in_flight.get(full)
        if earlier is not None and not earlier.poll():
            raise ValueError(
                f"{operation} {name!r}: an operation of that name is still in flight. "
                "Synchronize its handle first, or give each tensor a name of its own"
            )
        return full
