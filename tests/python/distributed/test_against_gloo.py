"""Seeded random programs give the same results on ringfuse as on Gloo. TEST_PROGRAMS runs more.

Gloo fails on some layouts, subclasses and modes, and does not order calls. So it runs each call to
its end, on plain tensors. ringfuse gets odd tensors of the same values in odd modes, and its calls
are waited for as late as they may be.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*deprecated")
IS_NEW = torch.__version__ >= "2.13"
TYPES = [torch.float32, torch.float64, torch.float16, torch.int8, torch.uint8, torch.int64]
TYPES += [torch.bfloat16, torch.complex64, torch.bool] * IS_NEW
SHAPES = [(1,), (3,), (0, 2), (2, 0), (2, 3), (2, 1, 3, 2), (3, 7001)]


class Subclass(torch.Tensor):
    pass


class PassingMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return operator(*arguments, **(options or {}))


def reversed_strides(tensor):
    dims = list(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims)


LAYOUTS = [
    lambda it: it,
    lambda it: torch.stack([it, it], -1)[..., 0],
    lambda it: torch.cat([it.new_zeros(1), it.flatten()])[1:].view(it.shape),
    reversed_strides,
]
KINDS = [
    lambda it: it,
    lambda it: it,
    lambda it: torch.nn.Parameter(it, requires_grad=False),
    lambda it: it.as_subclass(Subclass),
    lambda it: it.share_memory_(),
    # PyTorch itself cannot view a wrapped complex tensor as a real one in inference mode.
    lambda it: AsyncCollectiveTensor(it) if IS_NEW and not it.is_complex() else it,
]
MODES = (
    [contextlib.nullcontext] * 2 + [torch.no_grad, torch.inference_mode] + [PassingMode] * IS_NEW
)
MODES += [lambda: torch.autocast("cpu"), lambda: torch.device("meta")]


class Program:
    """All ranks draw the same calls from `rng`. The kinds of their tensors differ."""

    def __init__(self, seed, group):
        self.rank, self.size, self.group = dist.get_rank(), dist.get_world_size(), group
        self.rng, self.own_rng = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.generator = torch.Generator().manual_seed(seed * self.size + self.rank)
        self.dtype, self.shape = self.rng.choice(TYPES), self.rng.choice(SHAPES)
        # The program's tensors as plain ones, and the handles and futures to wait for.
        self.tensors, self.pending = [], []
        self.parts = [self.new(self.shape) for _ in range(self.size + 2)]
        self.wholes = [self.new((self.size * self.shape[0], *self.shape[1:])) for _ in range(2)]

    def new(self, shape):
        values = torch.randint(3, shape, generator=self.generator, device="cpu").to(self.dtype)
        layout, kind = self.own_rng.choice(LAYOUTS), self.own_rng.choice(KINDS)
        if self.group is not None:
            self.tensors.append(values)
            return values
        self.tensors.append(layout(values))
        return kind(self.tensors[-1])

    def reduction(self):
        if self.dtype is torch.bool:
            return self.rng.choice([ReduceOp.MAX, ReduceOp.MIN, ReduceOp.BOR])
        if self.dtype.is_complex:
            return ReduceOp.SUM
        bitwise = [ReduceOp.BAND, ReduceOp.BXOR] * (not self.dtype.is_floating_point)
        # Sums stay exact, and so are the same in any order.
        self.sums = getattr(self, "sums", 0) + 1
        return self.rng.choice(
            [ReduceOp.MAX, ReduceOp.MIN, *bitwise, *[ReduceOp.SUM] * (self.sums < 4)]
        )

    def draw(self):
        rng, root = self.rng, self.rng.randrange(self.size)
        part, *others = rng.sample(self.parts, self.size + 1)
        whole, other_whole = rng.sample(self.wholes, 2)
        on_root, is_real = others if self.rank == root else None, not self.dtype.is_complex
        calls = [
            lambda: (dist.all_reduce, rng.choice([part, whole]), self.reduction()),
            lambda: (dist.all_reduce_coalesced, [part, whole], self.reduction()),
            lambda: (dist.broadcast, rng.choice([part, whole]), root),
            lambda: (dist.all_gather, others, part),
            lambda: (dist.scatter, part, on_root, root),
            lambda: (dist.all_to_all_single, whole, other_whole),
            lambda: (dist.barrier,),
            lambda: (self.shift, part, others[0], rng.randrange(1, self.size), rng.randrange(3)),
        ]
        calls += [lambda: (dist.gather, part, on_root, root)] * is_real
        calls += [lambda: (dist.all_gather_into_tensor, whole, part)] * IS_NEW
        calls += [lambda: (dist.reduce_scatter_tensor, part, whole, self.reduction())] * IS_NEW
        calls += [lambda: (dist.reduce_scatter, part, others, self.reduction())] * IS_NEW
        return rng.choice(calls)()

    def shift(self, sent, received, distance, tag, group, async_op):
        works = [
            dist.isend(sent, (self.rank + distance) % self.size, group, tag),
            dist.irecv(received, (self.rank - distance) % self.size, group, tag),
        ]
        self.pending += works
        if not async_op:
            self.wait()

    def run(self):
        for _ in range(12):
            function, *arguments = self.draw()
            way, mode = (
                self.own_rng.choice(["blocking", "handle", "future"]),
                self.own_rng.choice(MODES),
            )
            is_async = self.group is None and way != "blocking"
            with mode() if self.group is None else contextlib.nullcontext():
                work = function(*arguments, group=self.group, async_op=is_async)
            if work is not None:
                wants_future = way == "future" and isinstance(work, dist.Work)
                self.pending.append(work.get_future() if wants_future else work)
        self.own_rng.shuffle(self.pending)
        self.wait()
        return self.tensors

    def wait(self):
        while self.pending:
            self.pending.pop().wait()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_PROGRAMS", 150))))
def test_a_random_program(gloo, seed):
    assert_close(Program(seed, None).run(), Program(seed, gloo).run(), rtol=0, atol=0)
