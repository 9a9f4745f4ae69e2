"""The native module's GPU path, on the test double of CUDA and NCCL. PyTorch cannot run on that."""

import os

import pytest
from launching import run

import ringfuse.torch as hvd


def test_device_memory_goes_through_nccl_and_comes_back_as_dlpack():
    def ranks():
        import ctypes as c

        from ringfuse import _native

        cuda, rank = c.CDLL("libcuda.so.1"), int(os.environ["RINGFUSE_RANK"])
        context, address, floats = c.c_void_p(), c.c_uint64(), c.c_float * 4
        comm = _native.Job.start({"is_elastic": False})

        def load(address):
            values = floats()
            assert cuda.cuMemcpyDtoHAsync_v2(values, address, c.c_size_t(16), None) == 0
            assert cuda.cuStreamSynchronize(None) == 0
            return list(values)

        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(c.byref(context), rank) == 0
        assert cuda.cuCtxSetCurrent(context) == 0
        assert cuda.cuMemAllocAsync(c.byref(address), c.c_size_t(16), None) == 0
        assert (
            cuda.cuMemcpyHtoDAsync_v2(address, floats(*[rank + 1] * 4), c.c_size_t(16), None) == 0
        )
        group = [(None, address.value, [2])], "f32", (rank, 0)

        [(capsule, shape, counts)] = comm.allgather("rows", group).wait()
        pointer = c.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = c.c_void_p, [c.py_object, c.c_char_p]
        managed = pointer(capsule, b"dltensor")
        assert list((c.c_int32 * 2).from_address(managed + 8)) == [2, rank]
        assert (load(c.c_uint64.from_address(managed)), shape, counts) == (
            [1, 1, 2, 2],
            [4],
            [2, 2],
        )
        comm.allreduce("sum", group, (hvd.Sum, 1.0, 1.0), True).wait()
        assert load(address) == [3, 3, rank + 1, rank + 1]

    double = os.environ.get("TEST_GPU_DOUBLE") or pytest.skip("it needs TEST_GPU_DOUBLE")
    run(2, ranks, LD_LIBRARY_PATH=double)
