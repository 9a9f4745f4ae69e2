"""Finds out which parameter of this rank is which parameter of the other ranks.

Parameters match by name. Several may have one name, such as the `weight` of two models, and those
match in the order in which they were given to optimizers. A rank may also have made an optimizer
that the others have not, and a process that enters an elastic job lacks those of earlier attempts.
If the ranks have counted a name differently, the parameters that are in use match.

Nothing here depends on when Python frees an optimizer, which may differ between ranks.
"""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Iterable
from typing import Any

import torch

from ..._errors import program_error
from .._job.process_sets import ProcessSet
from .._ops.allgather import start_allgather
from .gradient import Gradient


class Matching:
    """The parameters of all optimizers on one process set."""

    def __init__(self) -> None:
        # For each gradient, its name and its place among the parameters that have had that name.
        self._keys: dict[Gradient, tuple[str, int]] = {}
        self._totals: collections.Counter[str] = collections.Counter()
        # For each name, the place after that of the newest parameter that has been matched.
        self._matched_until: collections.Counter[str] = collections.Counter()
        # The matched gradients, with numbers and unique names that are the same on all ranks.
        self.numbers: dict[Gradient, int] = {}
        self.names: dict[Gradient, str] = {}

    def add(self, gradient: Gradient, name: str) -> None:
        if gradient not in self._keys or self._keys[gradient][0] != name:
            self._keys[gradient] = name, self._totals[name]
            self._totals[name] += 1

    def reset(self) -> None:
        self.numbers, self.names = {}, {}

    def extend(self, in_use: Iterable[Gradient], process_set: ProcessSet, rank: int) -> None:
        """Matches the gradients that any rank is using. All ranks call this together."""
        self._keys = {each: key for each, key in self._keys.items() if each.parameter() is not None}
        unmatched = {key: each for each, key in self._keys.items() if each not in self.numbers}
        used, offers = set(in_use), dict[str, Any]()
        for name, place in sorted(unmatched):
            counts = {"total": self._totals[name], "bases": [0, self._matched_until[name]]}
            offer = offers.setdefault(name, {**counts, "used": [], "idle": []})
            offer["used" if unmatched[name, place] in used else "idle"].append(place)
        gone = [number for each, number in self.numbers.items() if each not in self._keys]
        everyone = _gather({"gone": gone, "offers": offers}, process_set)

        gone_anywhere = {number for theirs in everyone.values() for number in theirs["gone"]}
        names = {
            each: self.names[each]
            for each, number in self.numbers.items()
            if number not in gone_anywhere
        }
        all_offers = {other: theirs["offers"] for other, theirs in everyone.items()}
        wanted = {name for it in all_offers.values() for name in it if it[name]["used"]}
        taken = set(names.values())
        for name in sorted(wanted):
            spellings = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
            for place in _choose(name, all_offers, process_set)[rank]:
                unique = next(itertools.filterfalse(taken.__contains__, spellings))
                names[unmatched[name, place]] = unique
                taken.add(unique)
                self._matched_until[name] = max(self._matched_until[name], place + 1)
        self.names, self.numbers = names, {each: number for number, each in enumerate(names)}


def _choose(name: str, all_offers: dict[int, Any], process_set: ProcessSet) -> dict[int, list[int]]:
    """For each rank, the places of its parameters of this name that are to match, in order."""
    nothing = {"total": 0, "bases": [0, 0], "used": [], "idle": []}
    offers: dict[int, Any] = {rank: it.get(name, nothing) for rank, it in all_offers.items()}
    # The ranks may have counted alike from the start, or at least since the last match.
    for index in range(2):
        counted = [(rank, offer, offer["bases"][index]) for rank, offer in offers.items()]
        totals = {offer["total"] - base for _, offer, base in counted}
        used = sorted({place - base for _, offer, base in counted for place in offer["used"]})
        chosen = {rank: [base + place for place in used] for rank, _, base in counted}
        exist = all({*chosen[rank]} <= {*it["used"], *it["idle"]} for rank, it in offers.items())
        if len(totals) == 1 and used[0] >= 0 and exist:
            return chosen
    count = max(len(offer["used"]) for offer in offers.values())
    for rank, offer in offers.items():
        # Taking the newest idle parameters is a guess. If it is wrong, the ranks notice before they
        # step, because they then step different parameters.
        chosen[rank] = sorted([*offer["used"], *reversed(offer["idle"])][:count])
        if len(chosen[rank]) < count:
            raise program_error(
                f"another rank has a gradient for {name!r}, but rank {process_set.ranks[rank]} has "
                "not given such a parameter to a DistributedOptimizer"
            )
    return chosen


def _gather(own: object, process_set: ProcessSet) -> dict[int, Any]:
    """The value of each rank of the set that has not joined."""
    sent = torch.frombuffer(bytearray(json.dumps(own), "ascii"), dtype=torch.uint8)
    [(gathered, counts)] = start_allgather([sent], "ringfuse.parameter names", process_set).wait()
    parts = enumerate(gathered.split(counts))
    return {rank: json.loads(bytes(part.tolist())) for rank, part in parts if len(part)}
