"""Counters of what a rank has done. The extension module fills them in."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Stats:
    """What this rank has done since the job started, on all process sets together."""

    operations: int
    bytes: int
    batches: int
    # The operations that had an input from `shared_tensor`, but copied it.
    fallbacks: int
    transfer_seconds: float
    # For each rank, the seconds for which this rank has waited because that rank came last.
    waited_for: list[float]
    # The seconds in which this rank had no operation under way, up to the end of its last one.
    compute_seconds: float
    # The seconds in which it only waited for other ranks to submit an operation.
    wait_seconds: float
    # The operations that were negotiated by a plan, and not one by one.
    planned: int
