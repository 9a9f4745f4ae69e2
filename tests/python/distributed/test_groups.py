"""Groups: their ranks, their timeouts, and their end."""

import inspect
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from ringfuse._native import open_jobs

SHORT = timedelta(seconds=1)


def test_a_group_with_any_timeout_is_a_part_of_the_one_job(size):
    group = dist.new_group(timeout=timedelta(hours=2))
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert (tensor.item(), len(open_jobs())) == (size, 1)
    dist.destroy_process_group(group)


@pytest.mark.needs("sort_ranks" in inspect.signature(dist.new_group).parameters)
def test_every_operation_follows_the_order_of_a_groups_ranks(size):
    members = [*range(1, size), 0]
    group = dist.new_group(members, sort_ranks=False)
    rank, ranks, options = dist.get_rank(group), range(size), {"group": group}
    own, everyone = torch.full((2,), rank), [torch.full((2,), each) for each in ranks]
    assert len(open_jobs()) == 1

    def empty(*shapes):
        return [torch.empty(shape, dtype=torch.int64) for shape in shapes]

    gathered, on_root, uneven = empty(*[2] * size), empty(*[2] * size), empty(*ranks)
    whole, share, part, first = empty(2 * size, 2, 2, 2)
    dist.all_gather(gathered, own, **options)
    dist.all_gather(uneven, torch.full((rank,), rank), **options)
    dist.gather(own, on_root if rank == 0 else None, members[0], **options)
    dist.all_gather_into_tensor(whole, own, **options)
    assert_close(
        (gathered, whole, on_root if rank == 0 else gathered),
        (everyone, torch.cat(everyone), everyone),
    )
    assert_close(uneven, [torch.full((each,), each) for each in ranks])
    dist.reduce_scatter_tensor(share, whole, **options)
    dist.scatter(part, everyone if rank == 1 else None, members[1], **options)
    dist.broadcast(first.copy_(own), members[0], **options)
    dist.reduce(total := own.clone(), members[0], **options)
    assert_close((share, part, first), (own * size, own, everyone[0]))
    assert_close(total, sum(everyone) if rank == 0 else own)

    sent, [received] = torch.repeat_interleave(torch.arange(size)) + 10 * rank, empty(rank * size)
    dist.all_to_all_single(received, sent, [rank] * size, list(ranks), **options)
    assert received.tolist() == [rank + 10 * each for each in ranks for _ in range(rank)]
    dist.send(own, members[(rank + 1) % size], **options)
    assert dist.recv(part, **options) == members[rank - 1] and part[0] == (rank - 1) % size
    dist.destroy_process_group(group)


@pytest.mark.parametrize("way", ["blocking", "future", "polling", "set_timeout", "barrier"])
def test_a_timeout_names_the_missing_rank_and_ends_only_its_group(rank, size, way, timeout):
    dist.barrier()
    group = dist.new_group(timeout=timeout if way in ("set_timeout", "barrier") else SHORT)
    tensor = torch.ones(1)
    if way == "set_timeout":
        group.set_timeout(SHORT)
    if rank != 1:
        with pytest.raises(RuntimeError, match=r"timed out after 1 s: .* for rank 1 \("):
            if way == "future":
                dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
            elif way == "polling":
                work = dist.all_reduce(tensor, group=group, async_op=True)
                while not work.is_completed():
                    time.sleep(0.01)
                work.wait()
            elif way == "barrier":
                options = dist.BarrierOptions()
                options.timeout = SHORT
                group.barrier(options).wait()
            else:
                dist.all_reduce(tensor, group=group)
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="unusable"):
        dist.all_reduce(tensor, group=group)
    dist.destroy_process_group(group)
    dist.all_reduce(tensor)
    assert tensor.item() == size


def test_a_receive_may_be_started_long_before_its_send(rank):
    dist.barrier()
    group = dist.new_group([0, 1], SHORT)
    work = dist.irecv(tensor := torch.zeros(1), 1, group) if rank == 0 else None
    time.sleep(2 * SHORT.total_seconds())
    dist.barrier()
    if rank == 1:
        dist.send(torch.ones(1), 0, group)
    assert rank != 0 or (work.wait() and tensor.item() == 1)
    dist.destroy_process_group(group)


@pytest.mark.needs(torch.__version__ >= "2.15")
def test_a_monitored_barrier_waits_for_a_late_rank_0_and_names_other_late_ranks(rank):
    group = dist.new_group()
    time.sleep(1 if rank == 0 else 0)
    dist.monitored_barrier(group, timedelta(seconds=0.2))
    if rank != 1:
        with pytest.raises(RuntimeError, match=r"for rank 1 \(.* to submit barrier"):
            dist.monitored_barrier(group, SHORT, wait_all_ranks=True)
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.needs(hasattr(dist, "BackendBase"))
def test_split_group(rank, size):
    ends = dist.split_group(split_ranks=[[0, size - 1]])
    if rank in (0, size - 1):
        alone = dist.split_group(ends, [[0], [1]], SHORT)
        dist.all_reduce(tensor := torch.full((1,), rank + 1), group=ends)
        dist.destroy_process_group(ends)
        dist.all_reduce(tensor, group=alone)
        assert (tensor.item(), alone.size(), len(open_jobs())) == (size + 1, 1, 1)
        dist.destroy_process_group(alone)
    else:
        assert ends == dist.GroupMember.NON_GROUP_MEMBER
    dist.barrier()


@pytest.mark.needs(hasattr(dist.distributed_c10d, "_abort_process_group"))
def test_aborting_a_group_ends_its_calls_and_no_others(rank):
    group = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        dist.distributed_c10d._abort_process_group(group)
        with pytest.raises(dist.DistBackendError, match="unusable"):
            work.wait()
    dist.barrier()
    if rank:
        with pytest.raises(dist.DistBackendError, match="unusable"):
            dist.barrier(group)
        dist.destroy_process_group(group)
