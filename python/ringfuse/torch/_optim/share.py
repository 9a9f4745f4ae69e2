"""What a sharded optimizer's `state` holds in place of a tensor with a value for each weight."""

from __future__ import annotations

import dataclasses
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each of these does to a share what it would do to that part of the whole tensor.
_CHANGES = {"zero_", "fill_", "mul_", "div_"}
_RESULTS = {"zeros_like", "mul", "div"}
_COPIES = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "clone"}
_ALIASES = {"detach", "data"}
_QUERIES = {"dtype", "device", "layout", "requires_grad", "grad", "_grad", "is_floating_point"}
_QUERIES |= {"is_cpu", "is_cuda", "is_sparse"}
_KNOWN = _CHANGES | _RESULTS | _COPIES | _ALIASES | _QUERIES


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

    def __repr__(self, **_: object) -> str:
        return f"this rank's share of a tensor of shape {list(self.cut.shape)}"

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        is_property = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_property else function.__name__
        share, *rest = arguments or [None]
        others = [*rest, *(options or {}).values()]
        tensors = [each for each in others if isinstance(each, Tensor)]
        if name == "data" and [type(each) for each in (share, *tensors)] == [Share, Share]:
            vars(share).update(vars(tensors[0]))
            return None
        # `to` takes only the type and the device from a tensor.
        needs_whole = any(name != "to" or isinstance(each, Share) for each in tensors)
        if needs_whole or name not in _KNOWN or not isinstance(share, Share):
            raise RuntimeError(
                f"{name} needs a whole tensor, but this rank has only its share of the optimizer's "
                "state. Call optimizer.consolidate_state_dict() on all ranks first"
            )
        result = function(share.plain, *rest, **options or {})
        if name in _QUERIES:
            return result
        if name in _CHANGES:
            share.history.checksum = share.history.after(name, others)
        return share if result is share.plain else share._derive(result, name, others)

    def _derive(self, result: Tensor, name: str, arguments: list[Any]) -> Share:
        if name in _ALIASES:
            return Share.of(result, self.cut, self.history)
        # One rank alone may move its shares, to make room for an evaluation for example.
        if name in _COPIES and result.dtype == self.plain.dtype:
            return Share.of(result, self.cut, History(self.history.checksum))
        action = (name, arguments) if name in _RESULTS else result.dtype
        return Share.of(result, self.cut, History(self.history.after(action)))
