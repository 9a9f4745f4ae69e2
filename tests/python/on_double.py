"""Drives the native module on the test double of CUDA and NCCL, where PyTorch cannot run."""

import ctypes as c

from ringfuse._horovod.process_sets import world
from ringfuse._native import CallOptions, ReduceOp, ReduceOptions, Stream
from ringfuse.torch._saving import confirm_before_saving


class DLManagedTensor(c.Structure):
    _fields_ = [
        ("data", c.c_uint64),
        ("device", c.c_int32 * 2),
        ("dimensions", c.c_int32),
        ("code_and_bits", c.c_uint8 * 2),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("rest", c.c_uint64 * 4),
    ]


new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


class Memory:
    """Floats on the current device."""

    def __init__(self, cuda, device, values):
        self.cuda, self.pointer, self.type = cuda, c.c_uint64(), c.c_float * len(values)
        self.size = c.c_size_t(c.sizeof(self.type))
        assert cuda.cuMemAllocAsync(c.byref(self.pointer), self.size, None) == 0
        assert cuda.cuMemcpyHtoDAsync_v2(self.pointer, self.type(*values), self.size, None) == 0
        self.device, self.length = device, len(values)

    def __dlpack__(self):
        shape = c.pointer(c.c_int64(self.length))
        tensor = DLManagedTensor(self.pointer.value, (2, self.device), 1, (2, 32), 1, shape)
        # It has no deleter, so it is never freed.
        c.pythonapi.Py_IncRef(c.py_object(tensor))
        return new_capsule(c.addressof(tensor), b"dltensor", None)

    def load(self, stream=0):
        values = self.type()
        assert (
            self.cuda.cuMemcpyDtoHAsync_v2(values, self.pointer, self.size, c.c_void_p(stream)) == 0
        )
        return list(values)


class DefaultStream(Stream):
    def __new__(cls, gpu):
        stream = super().__new__(cls, gpu.number, 0, lambda device: gpu.current)
        stream.allocate = gpu.allocate
        stream.hand_over = lambda owners: gpu.handed_over.append(gpu.current)
        return stream


class Gpu:
    """The device with this rank's number. Make it after `hvd.init`, as a program would."""

    def __init__(self):
        self.cuda, self.context, self.number = c.CDLL("libcuda.so.1"), c.c_void_p(), world().rank
        assert self.cuda.cuInit(0) == 0
        assert self.cuda.cuDevicePrimaryCtxRetain(c.byref(self.context), self.number) == 0
        # The stream that waits, and those to which the memory of calls has been handed over.
        self.current, self.handed_over = 0, []

    def new_stream(self):
        stream = c.c_void_p()
        assert self.cuda.cuStreamCreate(c.byref(stream), 1) == 0
        return stream.value

    def store(self, values):
        assert self.cuda.cuCtxSetCurrent(self.context) == 0
        return Memory(self.cuda, self.number, values)

    def allocate(self, length):
        memory = self.store([0] * (length // 4))
        return memory.pointer.value, memory

    def submit(self, collective, input, outputs=None, is_blocking=True):
        confirm_before_saving()
        call = CallOptions(will_wait=is_blocking, stream=DefaultStream(self))
        if collective == "allgather":
            return world().allgather(call, [input])
        return world().allreduce(call, [input], ReduceOptions(ReduceOp.Sum), outputs)

    def set(self, name, value):
        self.cuda.double_set(name.encode(), c.c_uint64(value))

    def get(self, name):
        return self.cuda.double_get(name.encode())
