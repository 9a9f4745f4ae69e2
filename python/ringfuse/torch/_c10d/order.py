"""The calls of a group that match by their order: those on the host, or those on GPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..._native import Communicator, set_round_owed
from .._runtime import memory
from .._runtime.guard import UNNAMED, describe_error
from .callbacks import Turn
from .calls import Call
from .errors import translated

T = TypeVar("T")


class Order:
    """A process set numbers its ranks in rising order, whereas a group may have them in any.

    `members` has the job's number of each rank of the group.
    """

    def __init__(self, comm: Communicator, members: list[int]) -> None:
        self.comm, self.size = comm, comm.size
        # The rank in the group of each rank of the process set, and the reverse.
        self.ranks = sorted(range(self.size), key=members.__getitem__)
        self._positions = sorted(range(self.size), key=self.ranks.__getitem__)
        self.rank, self.is_shuffled = self.ranks[comm.rank], members != sorted(members)
        self.latest: Call | None = None
        self.turns: list[Turn] = []

    def position(self, rank: int) -> int:
        """The process set's number for a rank of the group. The engine refuses one out of range."""
        return self._positions[rank] if 0 <= rank < self.size else rank

    def in_set_order(self, for_each_rank: Sequence[T]) -> list[T]:
        return [for_each_rank[rank] for rank in self.ranks]

    def in_group_order(self, for_each_position: Sequence[T]) -> list[T]:
        return [for_each_position[position] for position in self._positions]

    def submit(
        self,
        operation: Callable[..., Any],
        is_blocking: bool,
        arguments: tuple[Any, ...],
        conflicts: list[memory.InFlight],
        transfer: tuple[str, object] | None = None,
    ) -> Any:
        """Runs one of `operations`. If that fails before it has submitted, the peers fail too."""
        try:
            set_round_owed(True)
            memory.go_after(conflicts)
            return operation(self, is_blocking, *arguments)
        except BaseException as error:
            if set_round_owed(False):
                if transfer is None:
                    self.comm.refuse(UNNAMED, describe_error(error))
                else:
                    self.comm.refuse_transfer(*transfer, describe_error(error))
            if (ours := translated(error)) is error:
                raise
            raise ours from None
