"""Every operation of torch.distributed, against what the inputs imply. It needs 2 ranks or more."""

import functools
import operator
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*deprecated")
REDUCTIONS = {
    ReduceOp.SUM: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: operator.and_,
    ReduceOp.BOR: operator.or_,
    ReduceOp.BXOR: operator.xor,
}


def of(rank, *shape, dtype=torch.float32):
    """The input of a rank."""
    return ((torch.arange(torch.Size(shape).numel()).view(shape) * (rank + 2) + rank) % 5).to(dtype)


def of_all(*shape, **options):
    return [of(rank, *shape, **options) for rank in range(dist.get_world_size())]


@pytest.fixture(params=["blocking", "handle", "future", "strided"])
def way(request):
    return request.param


@pytest.fixture
def call(way):
    def call(function, *arguments, **options):
        work = function(*arguments, **options, async_op=way in ("handle", "future"))
        if way == "future" and isinstance(work, dist.Work):
            work = work.get_future()
        return work and work.wait()

    return call


@pytest.fixture
def lay_out(way):
    """In one of the ways, tensors have gaps between their elements."""
    return lambda it: torch.stack([it, it], -1)[..., 0] if way == "strided" else it.clone()


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool, torch.bfloat16])
def test_the_reductions(rank, size, op, dtype):
    tensor = of(rank, size, 4, dtype=dtype)
    if dtype.is_floating_point and op.name.startswith("B"):
        with pytest.raises(dist.DistBackendError, match="needs integers"):
            dist.all_reduce(tensor, op)
        return
    expected = functools.reduce(REDUCTIONS[op], of_all(size, 4, dtype=dtype))
    share, on_root = torch.empty_like(tensor[0]), tensor.clone()
    dist.reduce_scatter_tensor(share, tensor.view(-1), op)
    dist.reduce(on_root, 1, op)
    assert_close((share, on_root), (expected[rank], expected if rank == 1 else tensor))
    dist.all_reduce(tensor, op)
    assert_close(tensor, expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (300_000,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_all_reduce_reduce_and_broadcast(rank, size, call, lay_out, shape, dtype):
    inputs = of_all(*shape, dtype=dtype)
    summed, mean, reduced, sent = (lay_out(inputs[rank]) for _ in range(4))
    call(dist.all_reduce, summed)
    call(dist.all_reduce, mean, ReduceOp.AVG)
    call(dist.reduce, reduced, size - 1)
    call(dist.broadcast, sent, 1)
    total = sum(inputs)
    expected = total, total / size, total if rank == size - 1 else inputs[rank], inputs[1]
    assert_close((summed, mean, reduced, sent), expected)


@pytest.mark.parametrize("as_factor", [float, lambda it: torch.tensor([float(it)])])
def test_premul_sum_with_a_factor_for_each_rank(rank, size, as_factor):
    op, tensor, share = dist._make_nccl_premul_sum(as_factor(rank + 1)), of(rank, size), of(0, 1)
    expected = sum((other + 1) * each for other, each in enumerate(of_all(size)))
    dist.reduce_scatter_tensor(share, tensor, op)
    dist.all_reduce(tensor, op)
    assert_close((share[0], tensor), (expected[rank], expected))


def test_a_sparse_all_reduce(rank, size, call):
    def sparse(rank):
        return torch.sparse_coo_tensor([[0, rank + 1, rank + 1]], of(rank, 3, 2), (9, 2))

    tensor = sparse(rank)
    call(dist.all_reduce, tensor)
    assert_close(tensor.to_dense(), sum(sparse(each).to_dense() for each in range(size)))


@pytest.mark.parametrize("is_even", [True, False])
def test_the_list_forms(rank, size, call, lay_out, is_even):
    def rows(rank):
        return 2 if is_even else rank

    def empty(rows):
        return lay_out(torch.empty(rows, 3))

    ranks = range(size)
    parts = [of(each, rows(each), 3) for each in ranks]
    gathered, on_root = ([empty(rows(each)) for each in ranks] for _ in range(2))
    call(dist.all_gather, gathered, lay_out(parts[rank]))
    call(dist.gather, lay_out(parts[rank]), on_root if rank == 1 else None, 1)
    assert_close((gathered, on_root if rank == 1 else parts), (parts, parts))

    share = empty(rows(rank))
    call(dist.reduce_scatter, share, [lay_out(part * (rank + 1)) for part in parts])
    assert_close(share, parts[rank] * sum(each + 1 for each in ranks))

    received = [empty(rows(each + rank)) for each in ranks]
    call(
        dist.all_to_all, received, [lay_out(of(rank * 3 + to, rows(rank + to), 3)) for to in ranks]
    )
    assert_close(received, [of(each * 3 + rank, rows(each + rank), 3) for each in ranks])

    part = empty(2)
    call(dist.scatter, part, list(map(lay_out, of_all(2, 3))) if rank == 1 else None, 1)
    assert_close(part, of(rank, 2, 3))


def test_the_forms_with_a_single_tensor(rank, size, call, lay_out):
    for shape in [(size * 2, 3), (size, 2, 3)][: 1 + (torch.__version__ >= "2.2")]:
        whole = lay_out(torch.empty(shape))
        call(dist.all_gather_into_tensor, whole, lay_out(of(rank, 2, 3)))
        assert_close(whole, torch.cat(of_all(2, 3)).view(shape))
        share = lay_out(torch.empty(2, 3))
        call(dist.reduce_scatter_tensor, share, whole, ReduceOp.AVG)
        assert_close(share, of(rank, 2, 3))

    even = lay_out(torch.empty(size, 3))
    call(dist.all_to_all_single, even, lay_out(of(rank, size, 3)))
    assert_close(even, torch.stack([each[rank] for each in of_all(size, 3)]))
    splits, uneven = list(range(size)), lay_out(torch.empty(rank * size, 3))
    call(dist.all_to_all_single, uneven, of(rank, sum(splits), 3), [rank] * size, splits)
    assert_close(uneven, torch.cat([each.split(splits)[rank] for each in of_all(sum(splits), 3)]))


def test_an_input_may_be_a_view_of_the_output_and_the_reverse(rank, size):
    whole = of(rank, size, 4)
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    expected = torch.stack([of(each, size, 4)[each] for each in range(size)])
    assert_close(whole, expected)
    dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
    assert_close(whole[rank], size * expected[rank])


def test_the_coalesced_forms(rank, size, call):
    tensors = [of(rank, 2), of(rank, 3, 1)]
    lists = [[torch.empty_like(each) for each in tensors] for _ in range(size)]
    call(dist.all_gather_coalesced, lists, tensors)
    assert_close(lists, [[of(each, 2), of(each, 3, 1)] for each in range(size)])
    call(dist.all_reduce_coalesced, tensors)
    assert_close(tensors, [sum(of_all(2)), sum(of_all(3, 1))])


@pytest.mark.parametrize("is_async", [False, True])
def test_the_coalescing_manager(rank, size, is_async):
    inputs = [of(rank, size), of(rank, 2 * size)]
    wholes = [torch.empty(size * len(each)) for each in inputs]
    shares = [torch.empty(len(each) // size) for each in inputs]
    for function, calls in [
        (dist.all_gather_into_tensor, zip(wholes, inputs)),
        (dist.reduce_scatter_tensor, zip(shares, inputs)),
        (dist.all_reduce, zip(inputs)),
    ]:
        with _coalescing_manager(device=inputs[0].device, async_ops=is_async) as manager:
            for arguments in calls:
                function(*arguments)
        manager.wait()
    for whole, share, summed in zip(wholes, shares, inputs):
        parts = of_all(len(summed))
        expected = torch.cat(parts), sum(parts).chunk(size)[rank], sum(parts)
        assert_close((whole, share, summed), expected)


def test_the_object_forms(rank, size):
    objects = [{"rank": each, "text": "x" * 10**each} for each in range(size)]
    gathered, on_root, sent, own = [None] * size, [None] * size, [objects[rank]], [None]
    dist.all_gather_object(gathered, objects[rank])
    dist.gather_object(objects[rank], on_root if rank == 1 else None, 1)
    dist.broadcast_object_list(sent, 1)
    dist.scatter_object_list(own, objects if rank == 1 else None, 1)
    assert (gathered, sent, own) == (objects, [objects[1]], [objects[rank]])
    assert rank != 1 or on_root == objects


def test_all_ranks_send_first_and_receive_by_tag_and_from_any_source(rank, size, lay_out):
    after, before = (rank + 1) % size, (rank - 1) % size
    for tag in (1, 2):
        dist.send(lay_out(of(rank + tag, 400_000)), after, tag=tag)
    second, first = lay_out(torch.empty(400_000)), torch.empty(400_000)
    assert (dist.recv(second, before, tag=2), dist.recv(first, tag=1)) == (before, before)
    assert_close((first, second), (of(before + 1, 400_000), of(before + 2, 400_000)))


def test_batch_isend_irecv(rank, size):
    others = [each for each in range(size) if each != rank]
    received = [torch.empty(3) for _ in others]
    batch = [dist.P2POp(dist.irecv, *pair) for pair in zip(received, others)]
    batch += [dist.P2POp(dist.isend, of(rank + other, 3), other) for other in others]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(received, [of(rank + other, 3) for other in others])


def test_a_wait_that_times_out_can_be_repeated(rank):
    tensor = of(rank, 2)
    if rank == 0:
        work = dist.irecv(tensor, 1)
        with pytest.raises(dist.DistBackendError, match="receive from rank 1 .* timed out"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
    dist.barrier()
    if rank == 1:
        dist.send(tensor, 0)
    if rank == 0:
        assert work.wait() and work.is_completed()
        assert_close(work.result(), [of(1, 2)])


def test_a_receive_that_outlasts_the_groups_timeout_ends_that_group_alone(rank):
    group = dist.new_group([0, 1], timedelta(seconds=1))
    if rank == 0:
        for phrase in ("timed out after 1 s: rank 0 has waited .* for rank 1", "unusable"):
            with pytest.raises(dist.DistBackendError, match=phrase):
                dist.recv(torch.empty(1), 1, group)
    dist.barrier()
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="unusable"):
            dist.send(torch.ones(1), 0, group)
    if rank < 2:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("later", [dist.barrier, lambda: dist.all_reduce(torch.ones(1))])
def test_a_call_that_nobody_waits_for_has_ended_when_a_later_one_has(rank, size, later):
    gathered = [torch.empty(2) for _ in range(size)]
    dist.all_gather(gathered, of(rank, 2), async_op=True)
    later()
    assert_close(gathered, of_all(2))


def test_a_callback_may_wait_for_a_future_of_its_own(rank, size):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(of(rank, 2), async_op=True).get_future().then(again)
    assert_close(future.wait(), size * sum(of_all(2)))


def test_a_groups_methods_take_plain_arguments(rank, size):
    group, tensors = dist.group.WORLD, [of(rank, 2) for _ in range(3)]
    gathered = [torch.empty(2) for _ in range(size)]
    group.allgather(gathered, tensors[0]).wait()
    group.allreduce(tensors[0]).wait()
    group.allreduce([tensors[1]], ReduceOp.MAX).wait()
    group.broadcast(tensors[2], 1).wait()
    group.barrier().wait()
    assert_close(gathered, of_all(2))
    assert_close(tensors, [sum(gathered), torch.stack(gathered).amax(0), gathered[1]])
    assert dist.get_backend() == "ringfuse"


@pytest.mark.parametrize(
    ("wrong", "phrases"),
    [
        (lambda: dist.all_reduce(torch.ones(3)), [r"f32\[3\]", r"f32\[2\]"]),
        (lambda: dist.all_reduce(torch.ones(2).double()), ["f64", "f32"]),
        (lambda: dist.all_reduce(torch.ones(2), ReduceOp.MAX), ["Max", "Sum"]),
        (lambda: dist.broadcast(torch.ones(2), 0), ["broadcast", "allreduce"]),
        (lambda: dist.all_gather([torch.ones(2)], torch.ones(2)), ["list has 1 tensors"]),
    ],
)
def test_ranks_that_disagree_all_get_both_values_and_can_go_on(rank, size, wrong, phrases):
    with pytest.raises(RuntimeError) as caught:
        wrong() if rank == 1 else dist.all_reduce(torch.ones(2), async_op=True).get_future().wait()
    assert all(caught.match(phrase) for phrase in phrases)
    dist.all_reduce(tensor := torch.ones(2))
    assert tensor.tolist() == [size, size]


def test_a_barrier_that_meets_another_call_is_called_a_barrier(rank):
    with pytest.raises(dist.DistBackendError, match="called allreduce but rank 1 called barrier"):
        dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(2, device="cpu"))


def test_a_result_of_another_size_than_the_output_is_an_error(rank, size):
    splits, output = [1] * size if rank else [0, 2, *[1] * (size - 2)], torch.zeros(size)
    with pytest.raises(dist.DistBackendError, match=r"sent the shape \[1\] .* expected \[0\]"):
        dist.all_to_all_single(output, torch.ones(size), splits)
    assert not output.any()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"f32\[2\].*f32\[3\]|f32\[3\].*f32\[2\]"):
            dist.recv(torch.empty(2), 1)
    if rank == 1:
        dist.send(torch.ones(3), 0)
    dist.barrier()


@pytest.mark.parametrize("kind", ["part", "members alone", "another timeout", "another order"])
def test_new_groups_are_made_and_destroyed_again_and_again(rank, size, kind, timeout):
    members, options = [0, size - 1], {"timeout": timeout * (2 if kind == "another timeout" else 1)}
    if kind == "another order" and "sort_ranks" in dist.new_group.__code__.co_varnames:
        members, options["sort_ranks"] = members[::-1], False
    if kind == "members alone":
        options["use_local_synchronization"] = True
    for _ in range(2):
        if kind == "members alone" and rank not in members:
            break
        group = dist.new_group(members, **options)
        if rank in members:
            gathered, sent = [torch.empty(2), torch.empty(2)], of(rank, 2)
            dist.all_gather(gathered, sent, group)
            dist.broadcast(sent, size - 1, group)
            assert_close((gathered, sent), ([of(each, 2) for each in members], of(size - 1, 2)))
            dist.destroy_process_group(group)
    dist.barrier()
