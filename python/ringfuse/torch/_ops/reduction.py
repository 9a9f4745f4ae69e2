"""What allreduce and reducescatter share: Horovod's ops, the scales and compression."""

from __future__ import annotations

import functools
import numbers

from ..._native import ReduceOp, ReduceOptions, WireType
from .._compression import Compression

# `Average` divides by the number of ranks, and `ActiveAverage` by those that have not joined.
Average, Sum, Adasum, Min, Max, Product, ActiveAverage = range(7)
_OPS = {
    Average: ReduceOp.Average,
    Sum: ReduceOp.Sum,
    Adasum: ReduceOp.Adasum,
    Min: ReduceOp.Min,
    Max: ReduceOp.Max,
    Product: ReduceOp.Product,
    ActiveAverage: ReduceOp.ActiveAverage,
}
# The compressors whose work the engine can do itself.
BUILT_IN = [Compression.none, Compression.fp16, Compression.bf16]
_WIRE_TYPES = [None, WireType.F16, WireType.Bf16]


def engine_op(op: int) -> ReduceOp:
    if not isinstance(op, numbers.Integral) or op not in _OPS:
        known = "Average, ActiveAverage, Sum, Adasum, Min, Max or Product"
        raise ValueError(f"op is {op!r}, and not {known}")
    return _OPS[op]


class Reduction:
    """The options of a reduction as plain numbers, since a graph can hold nothing else."""

    SCHEMA = ("int op", "float prescale", "float postscale", "int compression")

    def __init__(
        self, op: int, prescale: float = 1.0, postscale: float = 1.0, compression: int = 0
    ) -> None:
        """`compression` is an index into `BUILT_IN`."""
        self.op, self.prescale, self.postscale = op, prescale, postscale
        self.compression = compression
        self.parameters = op, prescale, postscale, compression

    @functools.cached_property
    def options(self) -> ReduceOptions:
        wire_type = _WIRE_TYPES[self.compression]
        return ReduceOptions(engine_op(self.op), self.prescale, self.postscale, wire_type)


# Nearly every call has one of these, and need not make its own.
UNSCALED = {op: Reduction(op) for op in _OPS}
for _reduction in UNSCALED.values():
    _reduction.options  # noqa: B018


def reduction_of(op: int, prescale: float, postscale: float) -> Reduction:
    if prescale == postscale == 1.0 and op in UNSCALED:
        return UNSCALED[op]
    return Reduction(op, prescale, postscale)
