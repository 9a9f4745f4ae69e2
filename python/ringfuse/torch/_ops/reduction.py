"""What allreduce and reducescatter share: the ops, the types that they take, and compression."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .._compression import Compression, Compressor
from .._runtime.tensors import COMPLEX, NUMBERS, Tensors

# `Average` divides by the number of ranks, and `ActiveAverage` by those that have not joined.
Average, Sum, Adasum, Min, Max, Product, ActiveAverage = range(7)
# Only the backend of torch.distributed offers these.
BitAnd, BitOr, BitXor = range(7, 10)

# The op, the prescale, the postscale, and an index into `_ENGINE_COMPRESSORS`.
ReduceOptions = tuple[int, float, float, int]
_ENGINE_COMPRESSORS = [Compression.none, Compression.fp16, Compression.bf16]
OPTIONS_SCHEMA = ["int op", "float prescale", "float postscale", "int compression"]
AVERAGE_OPTIONS: ReduceOptions = (Average, 1.0, 1.0, 0)


def reduce_options(
    average: bool | None, op: int | None, prescale: float, postscale: float
) -> ReduceOptions:
    """Options with no compression. `average` is Horovod's old way of choosing the op."""
    if average is not None:
        if op is not None:
            raise ValueError("op supersedes average: give only one of them")
        op = Average if average else Sum
    return Average if op is None else op, prescale, postscale, 0


def check_types(tensors: Tensors, op: int) -> None:
    """Checks what the engine cannot: it sees bool as u8, and a complex number as two floats."""
    for tensor in tensors:
        is_linear_in_parts = tensor.dtype in COMPLEX and op in (Average, ActiveAverage, Sum, Adasum)
        if tensor.dtype not in NUMBERS and not is_linear_in_parts:
            raise ValueError(f"this reduction is not supported for tensors of {tensor.dtype}")


def delegate_compression(
    tensors: Tensors, options: ReduceOptions, compression: Compressor
) -> tuple[ReduceOptions, Compressor]:
    """Moves a built-in compressor into the options, and returns what is left for Python to run.

    The engine compresses while it reduces, with no extra pass over the data. It cannot do so for
    Adasum or for types that it does not know, and it knows nothing of a user's subclass.
    """
    is_for_engine = compression in _ENGINE_COMPRESSORS and options[0] != Adasum
    if is_for_engine and all(getattr(each, "dtype", None) in NUMBERS for each in tensors):
        return (*options[:3], _ENGINE_COMPRESSORS.index(compression)), Compression.none
    return options, compression


def with_compression(
    tensors: Tensors,
    options: ReduceOptions,
    compression: Compressor,
    reduce: Callable[[Tensors, ReduceOptions], Tensors],
) -> list[Tensor]:
    """Runs the blocking `reduce` between the compressor's two methods."""
    tensors = list(tensors)
    options, compression = delegate_compression(tensors, options, compression)
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in pairs], options)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]
