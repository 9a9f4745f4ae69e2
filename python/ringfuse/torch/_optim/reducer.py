"""Reduces the gradients of all optimizers on one process set.

Gradients are reduced in *exchanges*. A rank enters one at the end of a backward pass, and before a
step. In an exchange, the ranks gather each other's `Status` and agree on which gradients any of
them has to send. A rank that lacks one of those sends zeros. A gradient may have been sent earlier,
while the backward pass was running, and the exchange then only waits for it.

A rank that is about to step repeats exchanges until all ranks are about to step and have nothing
left to send. So ranks may differ in their numbers of backward passes, and in which parameters those
reach, and one step's gradients never meet another's.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..._errors import program_error
from .._job.process_sets import ProcessSet, communicator
from .._ops.allgather import start_allgather
from .._ops.allreduce import allreduce_
from .._ops.reduction import Average, Max, Sum
from . import transfers
from .checksum import checksum
from .gradient import ABSENT, DENSE, Gradient, Owner
from .matching import Matching


class Status(NamedTuple):
    """What a rank says in an exchange. Lists travel as hashes, since they rarely differ."""

    is_stepping: int
    # The backward passes since the ranks last stepped together. It is -1 on a rank that is here
    # only because another has announced this process set, and so is in the same pass as that rank.
    passes: int
    has_unmatched: int
    # The gradients that the rank has to send, with their layouts.
    layouts: int
    # The gradients in flight that the program has cleared.
    discarded: int
    # Whether autograd has added to a gradient that was already in flight.
    has_more: int
    # One bit for the id of each process set on which the rank will enter an exchange next.
    later_sets: int


class StepStatus(NamedTuple):
    """What a rank adds to its `Status` before a step, about the gradients that it will apply."""

    parameters: int = 0
    present: int = 0
    reductions: int = 0
    # Whether the program has changed a gradient since this step's last reduction.
    is_changed: int = 0
    has_reductions: int = 0


@functools.cache
def reducer_of(process_set: ProcessSet) -> Reducer:
    return Reducer(process_set)


class Reducer:
    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set, self.matching = process_set, Matching()
        self._epoch, self._passes = process_set._epoch, 0
        self._in_flight: list[tuple[list[Gradient], transfers.Wait]] = []
        # Autograd has a thread for each device.
        self._lock = threading.RLock()

    def send_early(self, gradients: list[Gradient]) -> None:
        """Starts a group of gradients during the backward pass, if that needs no agreement."""
        with self._lock:
            self._follow_epoch()
            for each in gradients:
                is_known = each in self.matching.numbers and not each.comes_in_parts
                if not is_known or each.sent is not None or each.local_layout() != DENSE:
                    return
            self._start(gradients, DENSE)

    def count_pass(self) -> None:
        self._follow_epoch()
        self._passes += 1

    def finish_backward(self, owners: list[Owner], later_sets: int) -> int:
        """Reduces the owners' gradients. Returns the `later_sets` of all ranks together."""
        gradients = [each for owner in owners for each in owner.gradients if each.owner is owner]
        with self._lock:
            while True:
                passes = self._passes if owners else -1
                statuses, _, _ = self._exchange(gradients, False, later_sets, passes)
                for status in statuses:
                    later_sets |= status.later_sets
                # A rank that is here for an earlier pass has more to come.
                is_early = any(not it.is_stepping and 0 <= it.passes < passes for it in statuses)
                if not is_early and not any(status.has_more for status in statuses):
                    return later_sets

    def prepare_step(self, owner: Owner) -> None:
        """Returns when all ranks have the same gradients for the owner's parameters."""
        with self._lock:
            while True:
                statuses, steps, has_reduced = self._exchange(owner.gradients, True, 0, 0)
                if has_reduced or not all(status.is_stepping for status in statuses):
                    continue
                self._passes = 0
                if self._are_equal(owner.gradients, steps):
                    return
                is_new = not any(step.has_reductions or step.is_changed for step in steps.values())
                for gradient in owner.gradients:
                    if is_new:
                        gradient.forget()
                    gradient.make_local()

    def _exchange(
        self, gradients: list[Gradient], is_stepping: bool, later_sets: int, passes: int
    ) -> tuple[list[Status], dict[int, StepStatus], bool]:
        """Also returns whether anything was reduced or matched, which outdates the statuses."""
        self._follow_epoch()
        numbers = self.matching.numbers
        sent = [each for group, _ in self._in_flight for each in group]
        for gradient in sent:
            gradient.check_if_discarded()
        layouts = {each: layout for each in gradients + sent if (layout := each.local_layout())}
        own = Status(
            is_stepping=is_stepping,
            passes=passes,
            has_unmatched=not all(map(numbers.__contains__, gradients)),
            layouts=_hash((numbers.get(each, -1), layout) for each, layout in layouts.items()),
            discarded=_hash(numbers[each] for each in sent if each.is_discarded),
            has_more=any(each.is_pending for each in sent),
            later_sets=later_sets,
        )
        step = self._step_status(gradients) if is_stepping else StepStatus()
        rows = self._gather([*own, *step], "ringfuse.backward or step")
        statuses = [Status(*row[: len(own)]) for row in rows.values()]

        must_match = any(status.has_unmatched for status in statuses)
        if must_match:
            self.matching.extend(gradients, self.process_set, communicator(self.process_set).rank)
        if must_match or any(status.layouts != own.layouts for status in statuses):
            layouts = self._agree_on(layouts)
        self._start_remaining(layouts)
        self._finish(active=len(rows))
        for gradient in gradients:
            gradient.keep()
        if any(status.discarded != own.discarded for status in statuses):
            raise program_error(
                "a backward pass has failed on only some ranks, or at different points, and its "
                "gradients have reached the other ranks. Call zero_grad() on all ranks"
            )
        steps = {rank: StepStatus(*row[len(own) :]) for rank, row in rows.items()}
        is_late = bool(layouts) and not all(status.is_stepping for status in statuses)
        if is_late and (early := [rank for rank, step in steps.items() if step.is_changed]):
            raise program_error(
                f"rank {early[0]} has changed its gradients, by clipping for example, but another "
                "rank had more backward passes to make for this step. Call optimizer.synchronize() "
                "before the change"
            )
        return statuses, steps, must_match or bool(layouts)

    def _gather(self, own: list[int], name: str) -> dict[int, list[int]]:
        """The list of each rank that has not joined, by its rank in the job."""
        row = torch.tensor([own], dtype=torch.int64, device="cpu")
        [(rows, counts)] = start_allgather([row], name, self.process_set).wait()
        active = (rank for rank, count in zip(self.process_set.ranks, counts) if count)
        return dict(zip(active, rows.tolist()))

    def _agree_on(self, layouts: dict[Gradient, int]) -> dict[Gradient, int]:
        matched = self.matching.numbers
        own = [layouts.get(each, ABSENT) for each in matched]
        agreed = torch.tensor(own, dtype=torch.uint8, device="cpu")
        allreduce_(agreed, name="ringfuse.gradient layouts", op=Max, process_set=self.process_set)
        return {each: layout for each, layout in zip(matched, agreed.tolist()) if layout}

    def _start_remaining(self, layouts: dict[Gradient, int]) -> None:
        started = {each for group, _ in self._in_flight for each in group}
        for gradient, layout in layouts.items():
            if gradient not in started:
                group = gradient.owner.groups.get(gradient) if layout == DENSE else None
                together = [each for each in group or [] if layouts.get(each) == DENSE]
                together = [each for each in together if each not in started] or [gradient]
                self._start(together, layout)
                started.update(together)

    def _start(self, gradients: list[Gradient], layout: int) -> None:
        name = f"gradient of {self.matching.names[gradients[0]]}"
        wait = transfers.start(gradients, layout, name, self.process_set)
        self._in_flight.append((gradients, wait))

    def _finish(self, active: int) -> None:
        """Waits for all that is in flight, even after an error. `active` ranks have not joined."""
        shares = {Sum: 1 / active, Average: len(self.process_set.ranks) / active}
        errors, received = [], []
        # The last gradient to be sent is the last to arrive, so this order blocks only once.
        while self._in_flight:
            gradients, wait = self._in_flight[-1]
            try:
                results: Iterable[torch.Tensor | None] = wait()
            except Exception as error:
                errors.append(error)
                results = [None] * len(gradients)
            self._in_flight.pop()
            share = shares.get(gradients[0].owner.options.op, 1.0)
            for gradient, result in zip(gradients, results):
                gradient.receive(result, share)
            received += gradients
        # Gradients may be views that share one version, so no version is final before this.
        for gradient in received:
            gradient.note_version()
        if errors:
            raise errors[-1]

    def _step_status(self, gradients: list[Gradient]) -> StepStatus:
        numbers = self.matching.numbers
        grads = [(each, grad) for each in gradients if (grad := each.parameter().grad) is not None]
        return StepStatus(
            parameters=_hash(numbers.get(each, -1) for each in gradients),
            present=_hash(numbers.get(each, -1) for each, _ in grads),
            reductions=_hash((numbers.get(each, -1), each.reductions) for each, _ in grads),
            has_reductions=any(each.reductions for each, _ in grads),
            is_changed=any(each.is_in_step and each.is_changed(grad) for each, grad in grads),
        )

    def _are_equal(self, gradients: list[Gradient], steps: dict[int, StepStatus]) -> bool:
        """Whether the ranks still have the same gradients after what the program did to them."""
        (first, ours), *others = steps.items()
        for rank, theirs in others:
            if theirs.parameters != ours.parameters:
                raise program_error(
                    f"ranks {first} and {rank} are stepping different optimizers, or optimizers "
                    "with different parameters. All ranks must make their steps in the same order"
                )
            if theirs.present == ours.present and theirs.reductions != ours.reductions:
                raise program_error(
                    f"ranks {first} and {rank} disagree on which backward passes belong to this "
                    "step: one has cleared or applied gradients that the other has kept. For a "
                    "gradient that only one rank needs, use torch.autograd.grad"
                )
        if any(theirs.present != ours.present for _, theirs in others):
            return False
        # A write through `.data` leaves no trace. A step with no reduction may well have had one.
        is_suspect = not any(step.has_reductions for step in steps.values())
        if not others or not (is_suspect or any(step.is_changed for step in steps.values())):
            return True
        gradients = sorted(gradients, key=self.matching.numbers.__getitem__)
        grads = [grad for each in gradients if (grad := each.parameter().grad) is not None]
        own = [checksum(grads)]
        if any(row != own for row in self._gather(own, "ringfuse.checksum of gradients").values()):
            return False
        for gradient in gradients:
            gradient.note_version()
        return True

    def _follow_epoch(self) -> None:
        """A rank that was joined, or is new, has missed what the other ranks have agreed on."""
        if self._epoch != self.process_set._epoch:
            self._epoch, self._passes = self.process_set._epoch, 0
            self._in_flight.clear()
            for gradient in self.matching.numbers:
                if gradient.sent is not None:
                    gradient.check_if_discarded()
                    gradient.receive(None, 1.0)
                gradient.start_step()
            self.matching.reset()


def _hash(items: Iterable[object]) -> int:
    """Python's hash of integers, and of their tuples and sets, is the same in every process."""
    return hash(frozenset(items))
