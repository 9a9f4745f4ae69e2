"""Calls whose memory overlaps take effect in the order in which they were made."""

import itertools
import random
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from ringfuse._native import Array, CallOptions, ReduceOp, ReduceOptions


def wait(works):
    for work in works:
        work.wait()


@pytest.mark.parametrize("length", [4, 1 << 12, 1 << 20])
@pytest.mark.parametrize("step", [1, 2])
def test_reductions_of_one_tensor(size, length, step):
    values = torch.ones(length * step)[::step]
    wait([dist.all_reduce(values, async_op=True) for _ in range(3)])
    assert values.unique().tolist() == [size**3]


def test_a_long_chain_on_one_tensor_needs_only_its_last_wait(rank, size):
    values = torch.full((2,), rank)
    works = [dist.all_reduce(values, dist.ReduceOp.MAX, async_op=True) for _ in range(2000)]
    works[-1].wait()
    assert values.tolist() == [size - 1] * 2 and all(work.is_completed() for work in works)


def test_a_call_reads_what_an_earlier_one_has_written_and_the_reverse(rank, size):
    own, parts = torch.full((1024,), rank + 1.0), [torch.zeros(1024) for _ in range(size)]
    gathering = dist.all_gather(parts, own, async_op=True)
    wait([dist.broadcast(own, 1, async_op=True), dist.all_reduce(parts[0], async_op=True)])
    gathering.wait()
    expected = [size, *range(2, size + 1)]
    assert [part.unique().item() for part in parts] == expected and own.unique().item() == 2


def test_the_order_holds_between_groups_and_for_a_blocking_call(size):
    other, values = dist.new_group(), torch.ones(1 << 16)
    first = dist.all_reduce(values, group=other, async_op=True)
    dist.all_reduce(values[10:])
    first.wait()
    assert (values[:10].unique().item(), values[10:].unique().item()) == (size, size**2)
    dist.destroy_process_group(other)


def test_a_rank_passes_on_what_it_has_not_yet_received(rank, size):
    values = torch.full((3,), rank)
    works = [dist.irecv(values, rank - 1)] if rank else []
    if rank < size - 1:
        works += [dist.isend(values, rank + 1), dist.isend(torch.full((3,), -1), rank + 1)]
    if rank:
        dist.recv(marker := torch.zeros_like(values), rank - 1)
        assert marker.tolist() == [-1] * 3
    wait(works)
    assert values.tolist() == [0] * 3


def test_a_call_that_depends_on_another_does_not_hold_up_the_program(rank, size):
    values, signal = torch.ones(2), torch.zeros(1)
    if rank:
        dist.recv(signal, 0)
    works = [dist.all_reduce(each, async_op=True) for each in (values, values, torch.ones(5))]
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        wait([dist.isend(signal, other) for other in range(1, size)])
    wait(works)
    assert values.tolist() == [size**2] * 2


def test_a_call_fails_on_all_ranks_if_the_call_that_was_to_fill_its_tensor_has(rank):
    values = torch.ones(2)
    if rank == 0:
        dist.irecv(values, 1)
    if rank == 1:
        dist.send(torch.ones(3), 0)
    with pytest.raises(RuntimeError, match=r"on the same memory has failed.*f32\[3\]"):
        dist.all_reduce(values)
    assert values.tolist() == [1, 1]
    dist.all_reduce(values)


def test_the_memory_of_a_failed_call_goes_to_no_new_tensor_until_the_error_is_raised(rank):
    work = dist.all_reduce(tensor := torch.ones(rank + 1), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    alive = weakref.ref(tensor)
    del work, tensor
    assert alive() is not None
    with pytest.raises(dist.DistBackendError, match="nobody has waited"):
        dist.barrier()


def test_a_timeout_holds_behind_a_call_of_another_group(rank):
    group, values = dist.new_group(), torch.ones(2)
    group.set_timeout(timedelta(seconds=0.3 if rank == 0 else 100))
    held = dist.irecv(values, 0) if rank == 0 else None
    with pytest.raises(dist.DistBackendError, match="timed out behind an earlier call"):
        dist.all_reduce(values, group=group, async_op=True)
        dist.barrier(group)
    if rank == 0:
        dist.isend(torch.ones(2), 0).wait()
        held.wait()
    dist.destroy_process_group(group)


def test_the_columns_of_a_matrix_do_not_wait_for_each_other_even_on_one_rank(rank, size):
    for after, before in [((rank + 1) % size, (rank - 1) % size), (rank, rank)]:
        grid = torch.full((4, 4), rank + 1.0)
        grid[:, 0] = grid[:, -1] = 0
        halos = [(dist.irecv, 0, before), (dist.irecv, -1, after)]
        halos += [(dist.isend, -2, after), (dist.isend, 1, before)]
        wait(dist.batch_isend_irecv([dist.P2POp(op, grid[:, at], to) for op, at, to in halos]))
        assert_close(grid[1], torch.tensor([before, rank, rank, after]) + 1.0)


def test_conflicts_are_found_exactly():
    rng, memory = random.Random(0), torch.arange(400, device="cpu")

    def view():
        shape, strides = ([rng.randrange(top) for _ in range(3)] for top in (5, 25))
        return memory.as_strided(shape, strides, rng.randrange(100))

    found = 0
    for a, b in ((view(), view()) for _ in range(3000)):
        overlap = not set(a.flatten().tolist()).isdisjoint(b.flatten().tolist())
        assert Array(a).overlaps(Array(b)) == Array(b).overlaps(Array(a)) == overlap
        found += overlap
    assert found > 100


def test_the_calls_on_gpus_have_an_order_of_their_own(rank, size, group_of):
    """No PyTorch without a GPU has CUDA tensors, so host tensors go into that order by hand."""
    on_gpus, results = group_of(dist.group.WORLD).communicator(is_on_gpu=True), []
    calls = [
        lambda it: dist.all_reduce(it, async_op=True),
        lambda it: on_gpus.allreduce(CallOptions(), [it], ReduceOptions(ReduceOp.Sum)),
    ]
    for index in itertools.islice(itertools.cycle([0, 1]), rank, rank + 2):
        tensor = torch.full((2,), 10.0**index, device="cpu")
        results.append((calls[index](tensor), tensor, index))
    for work, tensor, index in results:
        work.wait()
        assert tensor.tolist() == [size * 10**index] * 2
