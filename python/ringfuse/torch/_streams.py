"""PyTorch's streams and its allocator, in the form in which the extension uses them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._saving import confirm_before_saving


class Stream(_native.Stream):
    """The extension's stub explains the methods."""

    _stream: Any
    device: torch.device

    def allocate(self, length: int) -> tuple[int, Tensor]:
        with torch.cuda.stream(self._stream):
            memory = torch.empty(length, dtype=torch.uint8, device=self.device)
        return memory.data_ptr(), memory

    def make_current(self) -> None:
        torch.cuda.set_stream(self._stream)

    def make_side_current(self) -> None:
        torch.cuda.set_stream(side_stream(self.index))

    def hand_over(self, owners: list[Any]) -> None:
        current = torch.cuda.current_stream(self.index)
        for owner in owners:
            if not isinstance(owner, Tensor):
                owner = torch.empty(0, dtype=torch.uint8, device=self.device).set_(owner)
            owner.record_stream(current)


def wrap_current(device: int) -> Stream:
    """The extension calls this once for each stream."""
    confirm_before_saving()
    current = torch.cuda.current_stream(device)
    with torch.cuda.device(device):
        stream = Stream(device, current.cuda_stream, torch._C._cuda_getCurrentRawStream)
    stream._stream, stream.device = current, current.device
    return stream


@functools.cache
def side_stream(device: int) -> Any:
    """Where futures wait for their calls, so that the program's streams go on meanwhile."""
    return torch.cuda.Stream(device, priority=-1)
