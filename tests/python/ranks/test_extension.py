"""The extension's entries, on arrays that PyTorch has not made."""

import array
import pickle

import numpy as np
import pytest
import torch

import ringfuse.torch as hvd
from ringfuse._native import Array, CallOptions, ErrorKind, ReduceOp, ReduceOptions, Staged

SUM = ReduceOptions(ReduceOp.Sum)


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__


@pytest.fixture
def comm():
    yield hvd.global_process_set._comm
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()


@pytest.mark.parametrize("lend", [lambda it: it, OnlyDLPack, np.ndarray.__dlpack__, Array])
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"])
def test_an_entry_takes_a_buffer_or_dlpack(comm, size, lend, dtype):
    values = np.arange(6, dtype=dtype).reshape(2, 3)
    comm.allreduce(CallOptions(), [lend(values)], SUM).wait()
    assert values.ravel().tolist() == [size * each for each in range(6)]


def test_the_standard_librarys_buffers_need_no_array_library(comm, rank, size):
    numbers, everyone = array.array("d", [rank]), bytearray(size)
    comm.broadcast(CallOptions(), [numbers], size - 1).wait()
    comm.allgather(CallOptions(), [bytes([rank])], [everyone]).wait()
    assert (numbers.tolist(), list(everyone)) == ([size - 1], list(range(size)))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ([1.0, 2.0], TypeError, "expected DLPack or a buffer, not list"),
        (np.ones(4)[::2], ValueError, "not contiguous"),
        (np.ones(2)[::-1], ValueError, "not contiguous"),
        (np.frombuffer(bytes(16)), ValueError, "read-only"),
        (np.ones(2, dtype=">f8"), ValueError, "format"),
        (np.ones(2, dtype=bool), ValueError, "Sum is not supported for elements of bool"),
        (Staged([], lambda: 1 / 0), ZeroDivisionError, "division"),
    ],
)
def test_an_entry_that_raises_has_refused_its_round(comm, rank, bad, error, message):
    with pytest.raises(error if rank == 0 else hvd.HorovodInternalError, match=message):
        comm.allreduce(CallOptions(), [bad if rank == 0 else np.ones(2)], SUM).wait()


def test_arrays_with_negative_strides_overlap_exactly():
    values = np.arange(8)
    assert Array(values[::-2]).overlaps(Array(values[1:2]))
    assert not Array(values[::-2]).overlaps(Array(values[::2]))


def test_two_calls_may_read_the_same_memory_in_any_order_of_the_ranks(rank, size):
    own, names = torch.ones(1), ["first", "second"][:: 1 if rank % 2 else -1]
    handles = [hvd.allgather_async(own, name) for name in names]
    assert [len(hvd.synchronize(each)) for each in handles] == [size, size]


def test_an_errors_kind_survives_pickling(rank, several):
    with pytest.raises(hvd.HorovodInternalError) as caught:
        hvd.allreduce(torch.ones(rank + 1))
    assert pickle.loads(pickle.dumps(caught.value))._kind == ErrorKind.Mismatch


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_an_op_may_be_one_of_numpys_integers(size, factor):
    total = hvd.allreduce(torch.ones(1), op=np.int64(hvd.Sum), prescale_factor=factor)
    assert total.item() == factor * size
