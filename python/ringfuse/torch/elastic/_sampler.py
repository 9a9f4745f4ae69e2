"""A sampler that divides the rest of an epoch anew when the ranks change."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sized

import torch.utils.data

from ..._errors import program_error
from ..._horovod.job import JOB
from ..._horovod.process_sets import world
from ._progress import count_work


class ElasticSampler(torch.utils.data.Sampler):
    """Divides an epoch's samples among the ranks. Put it in the state, and call `record_batch`.

    So that all ranks get the same number, a few samples are repeated, fewer than there are ranks.
    With `pad=False` no sample is repeated, and the ranks must join after each epoch.
    """

    def __init__(
        self, dataset: Sized, shuffle: bool = True, seed: int = 0, *, pad: bool = True
    ) -> None:
        self.dataset, self.shuffle, self.seed, self.pad = dataset, shuffle, seed, pad
        self.epoch = self.processed_num = 0
        self._generation: int | None = None
        self._start(is_restored=False)

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch, or goes on with it if it is under way or has just been restored."""
        is_over = self.processed_num >= len(self.dataset) and not self._is_restored
        if epoch != self.epoch or is_over:
            self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Says that every rank has been through one more batch."""
        self.processed_num += batch_size * world().size
        count_work()

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._start(is_restored=True)

    def reset(self) -> None:
        """Divides the samples that have not been recorded among the present ranks."""
        if self.processed_num and self._generation != JOB.generation():
            raise program_error(
                "the job has gone back to a commit, but this ElasticSampler has not. Put it into "
                "the state"
            )
        self._generation = JOB.generation()
        order, comm = list(range(len(self.dataset))), world()
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.rank, self.num_replicas = comm.rank, comm.size
        self.remaining_indices = left = order[self.processed_num :]
        padding = itertools.islice(itertools.cycle(left), -len(left) % comm.size if self.pad else 0)
        self.indices = [*left, *padding][comm.rank :: comm.size]
        self.num_samples = len(self.indices)

    def __iter__(self) -> Iterator[int]:
        self._follow_ranks()
        self._is_restored = False
        return iter(self.indices)

    def __len__(self) -> int:
        self._follow_ranks()
        return self.num_samples

    def _start(self, is_restored: bool) -> None:
        """Takes the present position to be that of all ranks."""
        self._is_restored, self._generation = is_restored, JOB.generation()
        self.reset()

    def _follow_ranks(self) -> None:
        if JOB.generation() not in (None, self._generation):
            self.reset()
