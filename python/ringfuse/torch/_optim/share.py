"""What a sharded optimizer's `state` holds in place of a tensor with a value for each weight."""

from __future__ import annotations

import dataclasses
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each of these does to a share what it would do to that part of the whole tensor.
_CHANGES = {"zero_", "fill_", "mul_", "div_"}
_COPIES = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "clone", "zeros_like"}
_ALIASES = {"detach", "data"}
_QUERIES = {"dtype", "device", "is_cpu", "is_cuda", "is_sparse", "is_floating_point", "layout"}


class Cut(NamedTuple):
    """How a share was cut from its tensor."""

    shape: torch.Size
    # None if the tensor is contiguous.
    strides: tuple[int, ...] | None
    ranks: int


@dataclasses.dataclass
class History:
    """A checksum of what the script has done to a share and its aliases. Ranks must agree on it."""

    checksum: int = 0

    def after(self, *action: object) -> int:
        return zlib.crc32(repr(action).encode(), self.checksum)


class Share(Tensor):
    """A script may reset, scale or move a share. Any other use would give a wrong result."""

    # The same memory as a plain tensor.
    plain: Tensor
    cut: Cut
    history: History

    @staticmethod
    def of(plain: Tensor, cut: Cut, history: History) -> Share:
        share = plain.as_subclass(Share)
        share.plain, share.cut, share.history = plain, cut, history
        return share

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"this rank's share of a tensor of shape {list(self.cut.shape)}"

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        is_getter = function.__name__ == "__get__"
        name = function.__self__.__name__ if is_getter else function.__name__
        share, *rest = arguments or [None]
        others = [*rest, *(options or {}).values()]
        is_known = name in _CHANGES | _COPIES | _ALIASES | _QUERIES
        if not (is_known and isinstance(share, Share)) or any(map(torch.is_tensor, others)):
            raise RuntimeError(
                f"{name} needs a whole tensor, but this rank has only its share of the optimizer's "
                "state. Call optimizer.consolidate_state_dict() on all ranks first"
            )
        result = function(share.plain, *rest, **options or {})
        if name in _CHANGES:
            share.history.checksum = share.history.after(name, others)
        if name in _QUERIES:
            return result
        if result is share.plain:
            return share
        history = share.history if name in _ALIASES else History(share.history.after(name))
        return Share.of(result, share.cut, history)
