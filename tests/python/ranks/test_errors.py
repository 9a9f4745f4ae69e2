import pytest
import torch
from torch import ones

import ringfuse.torch as hvd

REFUSED = [
    lambda: hvd.allreduce(ones(1), average=True, op=hvd.Sum),
    lambda: hvd.allreduce(ones(1), op="sum"),
    lambda: hvd.allreduce(ones(1).bool()),
    lambda: hvd.allreduce(ones(1) * 1j, op=hvd.Max),
    lambda: hvd.allreduce(ones(1).to_sparse()),
    lambda: hvd.allreduce(ones(1, device="meta")),
    lambda: hvd.allreduce(ones(1), prescale_factor=float("nan")),
    lambda: hvd.allreduce(ones(1), name="x" * 2000),
    lambda: hvd.grouped_allreduce([]),
    lambda: hvd.broadcast(ones(1), hvd.size()),
    lambda: hvd.broadcast(ones(1), -1),
    lambda: hvd.reducescatter(ones(())),
    lambda: hvd.alltoall(ones(())),
    lambda: hvd.alltoall(ones(2), [3] * hvd.size()),
    lambda: hvd.alltoall(ones(2), [-1] * hvd.size()),
    lambda: hvd.alltoall(ones(9), [1] * (hvd.size() + 1)),
    lambda: hvd.alltoall(ones(9), ones(hvd.size())),
    lambda: hvd.sparse_allreduce_async(ones(1), "dense", hvd.Sum),
    lambda: hvd.poll(-5),
    lambda: hvd.ProcessSet(["a"]),
    lambda: hvd.broadcast_parameters(3, 0),
    lambda: hvd.broadcast_parameters({"count": 3}, 0),
]
FAILED = [
    lambda: hvd.allgather(ones(())),
    lambda: hvd.reducescatter(ones(2), op=hvd.Adasum),
    lambda: hvd.allreduce(ones(2).long(), op=hvd.Adasum),
]
MISMATCHED = [
    (lambda odd: hvd.grouped_allreduce([ones(2), ones(2).long()][: 1 + odd]), "2 tensors"),
    (lambda odd: hvd.allreduce(ones(2 + odd)), r"f32\[2\].*f32\[3\]"),
    (lambda odd: hvd.allreduce(ones(2).double() if odd else ones(2)), "f64"),
    (lambda odd: hvd.allreduce(ones(2), op=hvd.Max if odd else hvd.Sum), "Max"),
    (lambda odd: hvd.broadcast(ones(2), odd), "root 1"),
    (lambda odd: hvd.allgather(ones(2, 2 + odd)), "3"),
    (lambda odd: (hvd.allgather if odd else hvd.allreduce)(ones(2)), "allgather"),
    (
        lambda odd: hvd.grouped_allreduce(
            [ones(2), ones(2).double() if odd else ones(2)], name="g"
        ),
        r"f32\[2\] as tensor 1",
    ),
    (lambda odd: hvd.sparse_allreduce_async(ones(2 + odd).to_sparse(), "s", hvd.Sum)(), "3"),
]


@pytest.fixture(autouse=True)
def the_next_call_works(size):
    yield
    assert hvd.allreduce(ones(1), op=hvd.Sum) == size


@pytest.mark.parametrize("call", REFUSED)
def test_bad_arguments_are_a_value_error(call):
    with pytest.raises(ValueError):
        call()


@pytest.mark.parametrize("call", FAILED)
def test_what_horovod_refuses_later_is_an_internal_error(call):
    with pytest.raises(hvd.HorovodInternalError) as caught:
        call()
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(("call", "message"), MISMATCHED)
def test_a_mismatch_fails_on_all_ranks(rank, several, call, message):
    with pytest.raises(hvd.HorovodInternalError, match=message):
        call(int(rank == 1))


def test_a_call_that_one_rank_refuses_fails_on_the_others(rank, size, several):
    with pytest.raises(ValueError if rank == 0 else hvd.HorovodInternalError, match="evenly"):
        hvd.alltoall(ones(size + (rank == 0)))
    with pytest.raises(TypeError if rank == 0 else hvd.HorovodInternalError, match="not list"):
        hvd.allreduce([1.0] if rank == 0 else ones(1))


def test_a_name_is_refused_only_while_it_is_in_flight(rank, several):
    if rank == 0:
        handle = hvd.allreduce_async(ones(1), name="twice")
        with pytest.raises(ValueError, match="already has an operation of that name"):
            hvd.allreduce_async(ones(1), name="twice")
    hvd.barrier()
    if rank > 0:
        handle = hvd.allreduce_async(ones(1), name="twice")
    while not hvd.poll(handle):
        pass
    assert hvd.allreduce(torch.zeros(1), name="twice") == 0
    assert hvd.synchronize(handle) == 1


def test_a_result_that_cannot_be_written_back_frees_its_name():
    with pytest.raises(RuntimeError, match="single memory location"):
        hvd.allreduce_(ones(1).expand(3), name="expanded")
    assert hvd.allreduce(ones(1), name="expanded") == 1


def test_a_name_is_in_use_until_its_handle_is_synchronized_even_if_the_call_has_ended():
    handle = hvd.allreduce_async(ones(1), name="ended")
    # Operations run in order, so the first has ended when this one returns.
    hvd.allreduce(ones(1))
    with pytest.raises(ValueError, match="already has an operation of that name"):
        hvd.allreduce_async(ones(1), name="ended")
    assert hvd.synchronize(handle) == hvd.allreduce(ones(1), name="ended") == 1


@pytest.mark.parametrize("call", [hvd.allgather, hvd.reducescatter, hvd.alltoall])
def test_a_complex_scalar_has_no_rows(call):
    with pytest.raises(ValueError, match="scalar"):
        call(ones(()) * 1j)


def test_a_name_is_taken_until_its_handle_is_used_even_if_the_call_has_ended_at_once():
    for _ in range(50):
        handle = hvd.allreduce_async(torch.ones(1), name="taken")
        with pytest.raises(ValueError, match="taken"):
            hvd.allreduce_async(torch.ones(1), name="taken")
        hvd.synchronize(handle)
