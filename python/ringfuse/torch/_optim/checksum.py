"""A checksum of tensors, by which ranks find out whether they have the same values."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ..._native import Array, lend_plain

# A prime, so that the same element of two rows rarely lands in the same column.
_COLUMNS = 1021
# A tensor with fewer words than this costs less to copy than its own kernels cost to launch.
_SHORT = 16 * _COLUMNS
_WORDS = {1: torch.int8, 2: torch.int16}
# Pinned tensors that were dropped during the capture of a CUDA graph.
_dropped_in_capture: list[Tensor] = []


def checksum(tensors: list[Tensor]) -> int:
    """This waits for the tensors that are on a GPU."""
    on_host, wait_for_gpus = start_checksum(tensors)
    return hash((on_host, wait_for_gpus()))


def start_checksum(tensors: list[Tensor]) -> tuple[int, Callable[[], int]]:
    """The checksum of the tensors on the host, and a function that waits for that of the others."""
    digests, on_gpus = [], []
    for tensor in tensors:
        if tensor.is_cpu and (array := lend_plain(tensor)):
            digests.append(array.digest())
        elif tensor.is_cpu:
            digests += [Array(to_dlpack(part)).digest() for part in words_of(tensor)]
        elif not torch.cuda.is_current_stream_capturing():
            on_gpus += words_of(tensor)
    return hash(tuple(digests)), _start_digest(column_sums(on_gpus)) if on_gpus else lambda: 0


def start_rough_checksum(on_gpu: list[Tensor]) -> Callable[[], int]:
    """A checksum of dense tensors' norms, in any order. It is quick, and misses tiny changes."""
    if torch.cuda.is_current_stream_capturing():
        return lambda: 0
    return _start_digest(torch.stack(torch._foreach_norm(on_gpu)).double().sort().values)


def _start_digest(on_gpu: Tensor) -> Callable[[], int]:
    sums = on_gpu.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(on_gpu.device).record_event()

    def wait() -> int:
        # A wait would break the capture of a graph, whose replays nothing verifies anyway.
        if torch.cuda.is_current_stream_capturing():
            return 0
        copied.synchronize()
        return Array(to_dlpack(sums)).digest()

    weakref.finalize(wait, _free_pinned, sums).atexit = False  # type: ignore[misc]
    return wait


def _free_pinned(tensor: Tensor) -> None:
    """Freeing it records an event on its stream. PyTorch could not query one from a capture."""
    if torch.cuda.is_current_stream_capturing():
        _dropped_in_capture.append(tensor)
    else:
        _dropped_in_capture.clear()


def words_of(tensor: Tensor) -> list[Tensor]:
    """The tensor's bits as flat integers. A sparse tensor has two parts."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return words_of(merged.indices()) + words_of(merged.values())
    flat = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous()
    return [flat.view(_WORDS.get(flat.element_size(), torch.int32))] if len(flat) else []


def column_sums(parts: list[Tensor]) -> Tensor:
    """Integers wrap, so the result does not depend on the order in which a GPU adds them."""
    rows = [row.to(parts[0].device, torch.int32) for part in parts for row in _fold(part)]
    return torch.cat(_fold(torch.cat(rows)))


def _fold(words: Tensor) -> list[Tensor]:
    if len(words) < _SHORT:
        return [words]
    whole = len(words) - len(words) % _COLUMNS
    return [words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[whole:]]
