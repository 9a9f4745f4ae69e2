import json
import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import ringfuse.torch as hvd

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NUMBERS = [*FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
MOVED = [*NUMBERS, torch.bool, torch.complex64, torch.complex128]


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def values(rank, shape, dtype=torch.float32):
    return ((torch.arange(math.prod(shape)) + rank) % 4).reshape(shape).to(dtype)


def test_place_and_build(rank, size):
    assert hvd.is_initialized() and hvd.is_homogeneous()
    hvd.init()
    assert (hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()) == (
        rank,
        size,
        0,
        1,
    )
    assert hvd.cuda_built() and (hvd.nccl_built() == 0 or hvd.nccl_built() > 20000)
    assert not any(
        [hvd.mpi_built(), hvd.mpi_enabled(), hvd.mpi_threads_supported(), hvd.rocm_built()]
    )
    assert not any([hvd.gloo_built(), hvd.gloo_enabled(), hvd.ddl_built(), hvd.ccl_built()])


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(), (0, 5), (7, 3)])
def test_reductions(rank, size, dtype, shape):
    everyone = torch.stack([values(other, shape, torch.float64) for other in range(size)])
    expected = {
        hvd.Sum: everyone.sum(0),
        hvd.Average: everyone.sum(0) / size,
        hvd.Min: everyone.amin(0),
        hvd.Max: everyone.amax(0),
        hvd.Product: everyone.prod(0),
    }
    own = values(rank, shape, dtype)
    for op, result in expected.items():
        assert_close(hvd.allreduce(own, op=op), result.to(dtype))
        if shape:
            assert_close(hvd.reducescatter(own, op=op), result.to(dtype).tensor_split(size)[rank])
    same(own, values(rank, shape, dtype))


def test_all_forms_of_allreduce(size):
    ones, total = lambda: torch.ones(3), torch.full((3,), float(size))
    same(hvd.allreduce(ones(), False), total)
    same(hvd.allreduce(ones(), average=True), ones())
    same(hvd.synchronize(hvd.allreduce_async(ones(), None, "a", hvd.Sum)), total)
    own = ones()
    assert hvd.allreduce_(own, None, "a", hvd.Sum) is own
    assert hvd.synchronize(hvd.allreduce_async_(own, op=hvd.Sum)) is own
    same(own, total * size)

    mixed, sums = lambda: [ones(), ones().long(), ones()], [total, total.long(), total]
    same(hvd.grouped_allreduce(mixed(), op=hvd.Sum, name="g"), sums)
    same(hvd.synchronize(hvd.grouped_allreduce_async(mixed(), op=hvd.Sum)), sums)
    group = mixed()
    hvd.grouped_allreduce_(group, op=hvd.Sum, name="g")
    hvd.synchronize(hvd.grouped_allreduce_async_(group))
    same(group, sums)
    own = ones()
    same(hvd.grouped_allreduce_([own, own], op=hvd.Sum), [total, total])


def test_scales_and_compression(size):
    scales = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 1.5}
    same(hvd.allreduce(tensor([-7, 7]), **scales), tensor([int(-4.5 * size), int(4.5 * size)]))
    same(hvd.reducescatter(torch.ones(size), **scales), tensor([0.75 * size]))
    own = tensor([1.001])
    same(hvd.allreduce(own, compression=hvd.Compression.fp16), own.half().float())
    same(hvd.allreduce(own, compression=hvd.Compression.bf16), own.bfloat16().float())
    same(hvd.allreduce(tensor([70000]), compression=hvd.Compression.fp16), tensor([70000]))
    same(hvd.allreduce(tensor([60000.0]).half()), tensor([60000.0]).half())
    same(hvd.allreduce(tensor([1 + 2j]).conj(), op=hvd.Sum), tensor([size * (1 - 2j)]))


def test_adasum(rank, size):
    same(hvd.allreduce(torch.eye(size)[rank], op=hvd.Adasum), torch.ones(size))
    same(hvd.allreduce_(torch.full((5,), 3.0), op=hvd.Adasum), torch.full((5,), 3.0))


@pytest.mark.parametrize("dtype", MOVED)
def test_moving(rank, size, dtype):
    own, root = values(rank, (rank, 2), dtype), size - 1
    gathered = torch.cat([values(other, (other, 2), dtype) for other in range(size)])
    same(hvd.allgather(own), gathered)
    same(hvd.synchronize(hvd.allgather_async(own, "rows")), gathered)
    same(hvd.grouped_allgather([own, tensor([rank])]), [gathered, torch.arange(size)])
    same(hvd.synchronize(hvd.grouped_allgather_async([own])), [gathered])

    own, roots = values(rank, (3,), dtype), values(root, (3,), dtype)
    same(hvd.broadcast(own, root), roots)
    same(hvd.synchronize(hvd.broadcast_async(own, root)), roots)
    same(own, values(rank, (3,), dtype))
    same(hvd.broadcast_(own.clone(), root), roots)
    hvd.synchronize(hvd.broadcast_async_(own, root))
    same(own, roots)

    rows = torch.stack([values(other, (size, 2), dtype)[rank] for other in range(size)])
    same(hvd.alltoall(values(rank, (size, 2), dtype)), rows)


def test_alltoall_splits(rank, size):
    splits, own = list(range(size)), torch.full((size * size,), rank)
    expected = torch.arange(size).repeat_interleave(rank)
    for given in (splits, tensor(splits, dtype=torch.int32)):
        rows, received = hvd.alltoall(own, given)
        same(rows, expected)
        assert (received.tolist(), received.dtype) == ([rank] * size, torch.int32)
    assert hvd.synchronize(hvd.alltoall_async(own))[1].tolist() == [size] * size


def test_forms_of_reducescatter(rank, size):
    own, share = torch.arange(5.0), torch.arange(5.0).tensor_split(size)[rank]
    same(hvd.synchronize(hvd.reducescatter_async(own)), share)
    same(hvd.grouped_reducescatter([own, own.double()]), [share, share.double()])
    same(hvd.synchronize(hvd.grouped_reducescatter_async([own], op=hvd.Sum)), [share * size])


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 1], torch.t, lambda x: x[1:3], lambda x: x[::2, 1:]]
)
def test_views_have_their_logical_values_and_their_neighbours_are_untouched(rank, size, view):
    base = torch.arange(12.0).reshape(4, 3)
    for call, factor in [
        (lambda own: hvd.allreduce_(own, op=hvd.Sum), size * (size + 1) / 2),
        (lambda own: hvd.synchronize(hvd.broadcast_async_(own, size - 1)), size),
    ]:
        own = base * (rank + 1)
        expected = own.clone()
        view(expected).copy_(view(base) * factor)
        call(view(own))
        same(own, expected)
    same(hvd.allgather(view(base)), torch.cat([view(base)] * size))


def test_sparse(rank, size):
    own = torch.zeros(size + 1, 2)
    own[rank] = own[size] = 6.0
    expected = torch.full((size + 1, 2), 6.0)
    expected[size] *= size
    for op, divisor in [(hvd.Sum, 1), (hvd.Average, size)]:
        result = hvd.sparse_allreduce_async(own.to_sparse(1), "sparse", op)()
        assert result.is_sparse
        same(result.to_dense(), expected / divisor)


def test_names_match_in_any_order_and_are_scoped_by_operation(rank, size):
    order = sorted(range(20), key=lambda index: index * (rank + 1) * 7 % 23)
    handles = {index: hvd.allreduce_async(tensor([index]), name=f"n{index}") for index in order}
    same(hvd.allgather(tensor([1]), name="n0"), tensor([1] * size))
    while not hvd.poll(handles[3]):
        pass
    assert [hvd.synchronize(handles[index]).item() for index in range(20)] == list(range(20))
    assert hvd.synchronize(handles[0]) is None


def test_a_tensor_lives_on_while_it_is_in_flight(size):
    own = torch.ones(1 << 20)
    handle = hvd.allgather_async(own)
    own.data = torch.zeros(1)
    del own
    torch.full((1 << 20,), 7.0)
    assert hvd.synchronize(handle).sum() == size << 20


def test_process_sets(rank, size, several):
    ranks = list(range(1, size))
    subset = hvd.ProcessSet(ranks)
    assert (subset.size(), subset.rank(), subset.process_set_id) == (None, None, None)
    assert hvd.add_process_set(subset) is subset
    assert (subset.size(), subset.included(), subset.ranks) == (size - 1, rank > 0, ranks)
    assert (hvd.global_process_set.process_set_id, subset.process_set_id) == (0, 1)
    if rank > 0:
        assert subset.rank() == rank - 1
        same(hvd.broadcast(tensor([rank]), 1, process_set=subset), tensor([1]))
        same(hvd.allgather(tensor([rank]), process_set=subset), tensor(ranks))
        assert hvd.broadcast_object(rank, size - 1, process_set=subset) == size - 1
        hvd.barrier(subset)
        with pytest.raises(ValueError, match="root"):
            hvd.broadcast(tensor([rank]), 0, process_set=subset)
    else:
        with pytest.raises(ValueError, match="not part of"):
            hvd.allreduce(tensor([1]), process_set=subset)
    same(hvd.allreduce(tensor([1]), op=hvd.Sum), tensor([size]))
    for bad in (ranks, list(range(size)), [size], [0, 0], []):
        with pytest.raises(ValueError):
            hvd.add_process_set(bad)
    with pytest.raises(hvd.HorovodInternalError, match="but rank 1 gave"):
        hvd.add_process_set([rank])
    assert hvd.remove_process_set(subset) and not hvd.remove_process_set(subset)
    assert not hvd.remove_process_set(hvd.global_process_set)
    with pytest.raises(ValueError, match="removed"):
        hvd.barrier(subset)


def test_objects(rank, size):
    assert hvd.broadcast_object({"rank": rank} if rank == 0 else None) == {"rank": 0}
    assert hvd.allgather_object("x" * rank) == ["x" * other for other in range(size)]
    for call in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(TypeError if rank == 0 else hvd.HorovodInternalError, match="pickle"):
            call((each for each in []) if rank == 0 else None)


def test_what_has_no_name_travels_by_value(rank, size):
    assert hvd.broadcast_object(lambda: rank, size - 1, "function")() == size - 1


def test_timeline(rank, tmp_path):
    hvd.start_timeline(tmp_path / "trace.json")
    hvd.barrier()
    hvd.allreduce(tensor([1]), name="traced")
    hvd.stop_timeline()
    assert rank > 0 or "traced" in (tmp_path / "trace.json").read_text()


def test_work_on_another_stream_is_seen_and_sees_the_result(size):
    if not torch.ones(1).is_cuda:
        pytest.skip("it needs a GPU")
    own, side = torch.zeros(1 << 20), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        own += 1
        handles = [hvd.allgather_async(own), hvd.allreduce_async(own, op=hvd.Sum)]
    assert [hvd.synchronize(handle).sum().item() for handle in handles] == [size << 20] * 2


@pytest.mark.parametrize(
    "views",
    [
        lambda x: [x, x[1:]],
        lambda x: [x[1:], x],
        lambda x: [x, x],
        lambda x: [x[:4], x[2:], x[::2], x[3:4]],
    ],
)
def test_an_element_that_tensors_of_a_group_share_is_reduced_once(rank, size, views):
    for call in (
        hvd.grouped_allreduce_,
        lambda *given, op: hvd.synchronize(hvd.grouped_allreduce_async_(*given, op=op)),
    ):
        own = torch.arange(6.0) * (rank + 1)
        call(views(own), op=hvd.Sum)
        same(own, torch.arange(6.0) * size * (size + 1) / 2)
    same(hvd.grouped_allreduce(views(own), op=hvd.Sum), views(own * size))


def test_the_input_of_an_asynchronous_copying_call_may_change_at_once(rank, size):
    own = torch.ones(3)
    if rank > 0:
        hvd.barrier()
    handles = [hvd.allreduce_async(own), hvd.broadcast_async(own, 0)]
    group = hvd.grouped_allreduce_async([own])
    own.zero_()
    if rank == 0:
        hvd.barrier()
    same([*map(hvd.synchronize, handles), *hvd.synchronize(group)], [torch.ones(3)] * 3)


@pytest.mark.parametrize("compression", [hvd.Compression.fp16, hvd.Compression.bf16])
def test_compression_works_with_every_op_and_type(rank, size, compression):
    for dtype in FLOATS:
        own = tensor([rank + 1.0] * size, dtype=dtype)
        for op, expected in [(hvd.Min, 1), (hvd.Max, size), (hvd.Product, math.factorial(size))]:
            options = {"op": op, "compression": compression}
            same(hvd.allreduce(own, **options), torch.full_like(own, expected))
            same(hvd.reducescatter(own, **options), tensor([expected], dtype=dtype))
        own = torch.eye(size, dtype=dtype)[rank]
        same(hvd.allreduce(own, op=hvd.Adasum, compression=compression), torch.ones_like(own))
    own = tensor([1.0001 + 1j])
    same(hvd.allreduce(own * (rank == 0), op=hvd.Sum, compression=compression), own)


def test_a_subclass_of_a_built_in_compressor_has_its_own_methods_called():
    class Doubling(hvd.Compression.fp16):
        @classmethod
        def compress(cls, tensor):
            return super().compress(2 * tensor)

    same(hvd.allreduce(torch.ones(1), compression=Doubling), tensor([2.0]))


def test_a_name_may_be_any_value_that_can_be_printed(rank):
    same(hvd.allreduce(tensor([1]), name=7 if rank else "7"), tensor([1]))


def test_a_group_may_mix_the_cpu_and_a_gpu(size):
    if not torch.ones(1).is_cuda:
        pytest.skip("it needs a GPU")
    group = [torch.ones(size, device="cpu"), torch.ones(size)]
    same(hvd.grouped_allreduce(group), group)
    same(hvd.grouped_allgather(group), [each.repeat(size) for each in group])
    same(hvd.grouped_reducescatter(group), [each[:1] for each in group])
    hvd.grouped_allreduce_(group, op=hvd.Sum)
    assert [each[0].item() for each in group] == [size, size]


def test_unnamed_calls_share_one_timeline_track_for_each_communicator(rank, size, tmp_path):
    subset = hvd.add_process_set([0]) if size > 1 else hvd.global_process_set
    hvd.start_timeline(tmp_path / "trace.json")
    hvd.barrier()
    for length in range(1, 6):
        for process_set in [hvd.global_process_set, subset][: 1 + (rank == 0)]:
            hvd.allreduce(torch.ones(length), process_set=process_set)
            hvd.allgather(torch.ones(length), process_set=process_set)
    hvd.barrier()
    hvd.stop_timeline()
    hvd.remove_process_set(subset)
    if rank == 0:
        events = json.loads((tmp_path / "trace.json").read_text())
        names = [it for it in events if it["name"] == "thread_name" and it["pid"] == 1]
        tracks = [it["args"]["name"] for it in names if "barrier" not in it["args"]["name"]]
        assert len([name for name in tracks if "(unnamed)" in name]) == min(size, 2), tracks
        assert len(tracks) < 5, tracks


@pytest.mark.parametrize("is_async", [False, True])
def test_ranks_agree_if_only_one_of_them_has_a_tensor_that_is_not_contiguous(rank, size, is_async):
    def run(name, *arguments, **keywords):
        own = torch.arange(2.0 * size) + rank
        own = own.repeat_interleave(2)[::2] if rank == 0 else own
        result = getattr(hvd, name + "_async" * is_async)(own, *arguments, **keywords)
        result = hvd.synchronize(result) if is_async else result
        return (result[0] if isinstance(result, tuple) else result).tolist()

    each = [torch.arange(2.0 * size) + other for other in range(size)]
    total, rows = sum(each), slice(2 * rank, 2 * rank + 2)
    for _ in range(20):
        assert run("allreduce", op=hvd.Sum) == total.tolist()
        assert run("reducescatter", op=hvd.Sum) == total[rows].tolist()
        assert run("allgather") == torch.cat(each).tolist()
        assert run("alltoall") == torch.cat([it[rows] for it in each]).tolist()
        assert run("broadcast", size - 1) == each[-1].tolist()
