"""Drives the native module on the test double of CUDA and NCCL, where PyTorch cannot run."""

import ctypes as c

from ringfuse import _native
from ringfuse.torch._runtime.operations import _confirm_before_saving
from ringfuse.torch._runtime.process_sets import world


class Memory:
    """Floats on the current device."""

    def __init__(self, cuda, values):
        self.cuda, self.pointer, self.type = cuda, c.c_uint64(), c.c_float * len(values)
        self.size = c.c_size_t(c.sizeof(self.type))
        assert cuda.cuMemAllocAsync(c.byref(self.pointer), self.size, None) == 0
        assert cuda.cuMemcpyHtoDAsync_v2(self.pointer, self.type(*values), self.size, None) == 0
        self.tensor = "f32", self.pointer.value, [len(values)]

    def load(self):
        values = self.type()
        assert self.cuda.cuMemcpyDtoHAsync_v2(values, self.pointer, self.size, None) == 0
        return list(values)


class Gpu:
    """The device with this rank's number. Make it after `hvd.init`, as a program would."""

    def __init__(self):
        self.cuda, self.context, self.number = c.CDLL("libcuda.so.1"), c.c_void_p(), world().rank
        assert self.cuda.cuInit(0) == 0
        assert self.cuda.cuDevicePrimaryCtxRetain(c.byref(self.context), self.number) == 0

    def store(self, values):
        assert self.cuda.cuCtxSetCurrent(self.context) == 0
        return Memory(self.cuda, values)

    def allocate(self, length):
        memory = self.store([0] * (length // 4))
        return memory.pointer.value, memory

    def submit(self, collective, input, outputs=(), is_blocking=True) -> _native.Handle:
        _confirm_before_saving()
        call = "", collective, (1, 1.0, 1.0, 0) if collective == "allreduce" else None
        gpu, outputs = (self.number, 0, self.allocate), [each.tensor for each in outputs]
        return world().submit(call, [input.tensor], outputs, None, gpu, is_blocking)

    def set(self, name, value):
        self.cuda.double_set(name.encode(), c.c_uint64(value))

    def get(self, name):
        return self.cuda.double_get(name.encode())
