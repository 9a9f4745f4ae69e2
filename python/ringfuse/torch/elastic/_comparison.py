"""Checks that the ranks commit equal values, because a recovery gives all ranks those of one."""

from __future__ import annotations

import hashlib
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import program_error
from ..._horovod.process_sets import world
from .._ops.broadcast import used_roots
from .._ops.plain import allgather_json
from .._optim.checksum import checksum
from .._optim.steppers import AdasumStepper
from ._parts import Parts

_NAMED = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_LITERAL = (str, int, bool, type(None))


class Comparison(NamedTuple):
    # A rank that has missed nothing, and the names of the values in which others differ from it.
    leader: int
    stale_names: list[str]
    has_all_ranks: bool


def compare(values: dict[str, Any], parts: Parts, work: list[int]) -> Comparison:
    """Fails on all ranks unless those with the greatest `work` have equal values.

    The other ranks have missed something while they had joined.
    """
    digester = _Digester(parts)
    digests = {name: digester.digest(value) for name, value in values.items()}
    everyone = allgather_json((world().rank, work, digests), "ringfuse.digests")
    most = max(work for _, work, _ in everyone)
    leaders = {rank: theirs for rank, work, theirs in everyone if work == most}
    if names := _different(list(leaders.values())):
        leaves = digester.leaves(names[0], values.get(names[0]))
        own = {path: digester.digest(value) for path, value in leaves}
        gathered = allgather_json((world().rank, own), "ringfuse.digests")
        raise _difference(names[0], {rank: it for rank, it in gathered if rank in leaders})
    stale_names = _different([theirs for _, _, theirs in everyone])
    return Comparison(min(leaders), stale_names, len(everyone) == world().size)


def check_sync(
    sync: Callable[[], object], values: Callable[[], dict[str, Any]], parts: Parts, root: int
) -> None:
    """Runs a subclass's `sync`, and fails if that gives the root a value of rank 0.

    Horovod's rank 0 always has the state, but here it may be a newcomer.
    """

    def digests() -> list[dict[str, int]]:
        digester = _Digester(parts)
        own = {name: digester.digest(value) for name, value in values().items()}
        return allgather_json(own, "ringfuse.digests")

    before = digests()
    used_roots.clear()
    sync()
    # A `sync` may also just reset an attribute to the value that a newcomer starts with.
    has_used_rank_0 = 0 in used_roots
    for name, digest in digests()[root].items():
        if has_used_rank_0 and before[0].get(name) == digest != before[root].get(name):
            raise program_error(
                f"sync() has replaced state.{name} by the value of rank 0, but rank {root} has "
                "the newest commit. Broadcast from self.root_rank"
            )


def _different(digests: list[dict[str, int]]) -> list[str]:
    if all(each == digests[0] for each in digests):
        return []
    names = dict.fromkeys(name for each in digests for name in each)
    return [name for name in names if len({each.get(name) for each in digests}) > 1]


def _difference(name: str, by_rank: dict[int, dict[str, int]]) -> Exception:
    path = [*_different(list(by_rank.values())), name][0]
    first = by_rank[min(by_rank)].get(path)
    alike = [rank for rank, digests in by_rank.items() if digests.get(path) == first]
    return program_error(
        f"state.{path} differs between ranks {alike} and ranks {sorted({*by_rank} - {*alike})}, "
        "but a state must be the same on all ranks. Give every rank the same seed and data set. "
        "Allreduce a value such as a running loss before you store it, or keep it out of the state"
    )


class _Digester:
    """Equal values get equal digests, which their pickles would not.

    It leaves out what each rank updates alone by design, and what any rank's value can stand for:
    a model's buffers, and the state of an optimizer that steps on the rank's own gradients.
    """

    def __init__(self, parts: Parts) -> None:
        self._steps_alone = bool(parts.local_steppers) or any(
            isinstance(each, AdasumStepper) for each in parts.steppers
        )
        # For the keys of each model's `state_dict`, those that are not of parameters.
        self._buffers: dict[frozenset[str], set[str]] = {}
        for module in parts.modules:
            state = module.state_dict(keep_vars=True)
            buffers = {key for key, it in state.items() if not isinstance(it, torch.nn.Parameter)}
            self._buffers[frozenset(state)] = buffers
        self._tensors: list[Tensor] = []
        self._ancestors: set[int] = set()

    def digest(self, value: Any) -> int:
        self._tensors = []
        text = self._describe(value).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(text).digest()[:8], "big") ^ checksum(self._tensors)

    def leaves(self, path: str, value: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping) and depth:
            for key, inner in self._shared_items(value):
                yield from self.leaves(f"{path}[{key!r}]", inner, depth - 1)
        else:
            yield path, value

    def _shared_items(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        """A `state_dict` is known by its keys, since the program may keep a copy of one."""
        is_local = self._steps_alone and "param_groups" in mapping
        own = {"state"} if is_local else self._buffers.get(frozenset(mapping), set())
        return [(key, value) for key, value in mapping.items() if key not in own]

    def _describe(self, value: Any) -> str:
        """A text for all of the value but the elements of its tensors, which it collects."""
        if isinstance(value, float):
            return repr(int(value)) if value.is_integer() else float.__repr__(value)
        if type(value) in _LITERAL:
            return repr(value)
        if isinstance(value, Tensor):
            return self._describe_tensor(value)
        if type(value).__name__ == "ndarray" and value.nbytes and not value.dtype.hasobject:
            data = (value if value.flags.carray else value.copy()).reshape(-1).view("u1")
            self._tensors.append(torch.frombuffer(data, dtype=torch.uint8))
            return f"{value.dtype}{value.shape}"
        if isinstance(value, (bytes, bytearray)):
            return f"{len(value)} bytes {zlib.crc32(value)}"
        if isinstance(value, _NAMED):
            return value.__qualname__
        if isinstance(value, torch.device):
            return value.type
        if id(value) in self._ancestors:
            return "..."
        self._ancestors.add(id(value))
        try:
            return f"({','.join(map(self._describe, self._contents(value)))})"
        finally:
            self._ancestors.remove(id(value))

    def _describe_tensor(self, tensor: Tensor) -> str:
        if torch.nn.parameter.is_lazy(tensor):
            return "lazy"
        if tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_meta:
            self._tensors.append(tensor.int_repr() if tensor.is_quantized else tensor)
        return f"{tensor.dtype}{tuple(tensor.shape)}"

    def _contents(self, value: Any) -> Any:
        """The parts of a value, in an order that depends on no hash seed and on no history."""
        if isinstance(value, (list, tuple)):
            return value
        if isinstance(value, Mapping):
            items = sorted(self._shared_items(value), key=lambda item: self._order(item[0]))
            return [each for item in items for each in item]
        if isinstance(value, (set, frozenset)):
            return sorted(value, key=self._order)
        if isinstance(value, torch.nn.Module):
            return list(value.parameters())
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            # A sync could not send the value either, so only a subclass can be keeping it.
            return [type(value)]
        if isinstance(reduced, str):
            return [reduced]
        # The last two are iterators over the items of a collection, if the value is one.
        return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]

    def _order(self, key: Any) -> str:
        count = len(self._tensors)
        text = self._describe(key)
        tensors, self._tensors[count:] = self._tensors[count:], []
        return f"{text}{checksum(tensors)}" if tensors else text
