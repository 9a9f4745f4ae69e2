"""The join, during which a rank still takes part in the steps of sharded optimizers."""

from ..._horovod.process_sets import added, world
from .._guard import outside_graphs, refuse_tracing
from .sharded import take_part


@outside_graphs
def join(device: int = -1) -> int:
    """Says that this rank has run out of batches, and returns when all ranks have.

    Meanwhile, the other ranks' operations complete without this rank. The result is the rank with
    the newest weights, and `join_and_sync` also fetches those weights. `device` is ignored.
    """
    refuse_tracing("join")
    try:
        while (joined := world().join()).is_recalled:
            take_part(joined.last_rank)
        return joined.last_rank
    finally:
        for process_set in added.values():
            process_set._epoch += 1
