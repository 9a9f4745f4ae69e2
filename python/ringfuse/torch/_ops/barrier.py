"""Barrier and join, the collectives that have no tensors."""

from .._runtime.guard import collective
from .._runtime.process_sets import ProcessSet, added, communicator, global_process_set
from .joined_tasks import join_and_serve


@collective("barrier")
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns when all ranks of the set have called it or have joined."""
    communicator(process_set).barrier()


def join(device: int = -1) -> int:
    """Says that this rank has run out of batches, and returns when all ranks have.

    Meanwhile, the other ranks' operations complete without this rank. The result is the rank with
    the newest weights, and `join_and_sync` also fetches those weights. `device` is ignored.
    """
    try:
        return join_and_serve()
    finally:
        for process_set in added.values():
            process_set._epoch += 1
