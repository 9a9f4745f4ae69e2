"""Knows which calls in flight use which memory, so that calls which overlap take effect in order."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ..._native import MemoryClaims
from .event import Event
from .tensors import Tensors, unwrap


class InFlight(Protocol):
    """A call of either front that has not ended."""

    ended: Event

    def ends_within(self, seconds: float | None) -> bool: ...

    def hurry(self) -> None:
        """Says that something depends on the call, although no thread may be waiting for it."""

    def order_current_stream(self) -> None: ...


_claims = MemoryClaims()


def claim(call: InFlight, read: Tensors, written: Tensors) -> list[InFlight]:
    """Notes the call's tensors until it ends. Returns the earlier calls that it must go after."""
    claims = _claims
    earlier = claims.claim(call, _layouts(read), _layouts(written))
    call.ended.then(lambda: claims.release(call))
    return earlier


def conflicts(read: Tensors, written: Tensors) -> list[InFlight]:
    """The calls that write what a new call would use, or that read what it would write."""
    return _claims.conflicts(_layouts(read), _layouts(written)) if _claims else []


def wait_until_free(tensors: Tensors, will_write: bool) -> None:
    """Waits for the `conflicts` of a call on these tensors. Their errors stay with them."""
    if _claims:
        for call in conflicts((), tensors) if will_write else conflicts(tensors, ()):
            call.hurry()
            call.ends_within(None)
            call.order_current_stream()


def _layouts(tensors: Tensors) -> list[tuple[int, int, Sequence[int], Sequence[int]]]:
    layouts = []
    for tensor in tensors:
        try:  # noqa: SIM105
            layouts.append(_layout(tensor))
        except (AttributeError, RuntimeError):
            # It is for the call itself to refuse what has no address, so that its peers fail too.
            pass
    return layouts


def _layout(tensor: Any) -> tuple[int, int, Sequence[int], Sequence[int]]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        # A result replaces a sparse tensor's memory, so the tensor's own address stands for that.
        return tensor._cdata, 1, (), ()
    tensor = unwrap(tensor)
    return tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride()


def _forget_claims() -> None:
    global _claims
    _claims = MemoryClaims()


os.register_at_fork(after_in_child=_forget_claims)
