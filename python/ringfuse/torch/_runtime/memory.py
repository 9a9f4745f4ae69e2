"""Knows which memory the calls in flight use, so that calls which overlap take effect in order."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ..._errors import program_error
from ..._native import Event, MemoryClaims
from .tensors import Tensors, unwrap


class InFlight(Protocol):
    """A call of either front that has not ended."""

    ended: Event
    error: BaseException | None
    # Keeps the claimed tensors alive, or else a new tensor could inherit a failed call's claim.
    claimed: object

    def ends_within(self, seconds: float | None) -> bool: ...

    def order_current_stream(self) -> None: ...

    def mark_reported(self) -> None:
        """Says that the program has been told of the call's error."""


_claims = MemoryClaims()


def claim(call: InFlight, read: Tensors, written: Tensors) -> list[InFlight]:
    """Notes the call's tensors until its `release`. Returns the calls that it must go after."""
    call.claimed = read, written
    return _claims.claim(call, _layouts(read) if read else (), _layouts(written))


def release(call: InFlight) -> None:
    """A call that has failed is released only when the program has been told."""
    _claims.release(call)
    call.claimed = None


def is_used(contiguous: torch.Tensor) -> bool:
    """A quick way to rule out `conflicts`."""
    return _claims.is_used(contiguous.data_ptr(), contiguous.nbytes)


def conflicts(read: Tensors, written: Tensors) -> list[InFlight]:
    """The calls that write what a new call would use, or that read what it would write."""
    return _claims.conflicts(_layouts(read), _layouts(written)) if _claims else []


def wait_until_free(tensors: Tensors, will_write: bool) -> None:
    """Waits for the `conflicts` of a call on these tensors."""
    if _claims:
        earlier = conflicts((), tensors) if will_write else conflicts(tensors, ())
        for call in earlier:
            call.ends_within(None)
        go_after(earlier)


def go_after(ended: list[InFlight]) -> None:
    """Comes just before a call is submitted. If its tensors lack a result, it must fail too."""
    for call in ended:
        call.order_current_stream()
        if call.error is not None:
            call.mark_reported()
            prefix = "an earlier call on the same memory has failed: "
            raise program_error(prefix + str(call.error).removeprefix(prefix))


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
    if type(tensor) is torch.Tensor and tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes, (), ()
    tensor = unwrap(tensor)
    return tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride()


def _forget_claims() -> None:
    global _claims
    _claims = MemoryClaims()


os.register_at_fork(after_in_child=_forget_claims)
