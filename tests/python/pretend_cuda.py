"""Makes PyTorch's float32 tensors pass for CUDA tensors, so that ringfuse's code for those runs.

PyTorch still computes on the host, and at once. So this shows that the code takes the right steps
and gives the right values, but not that it orders real streams well.
"""

import contextlib
import ctypes as c
import functools
import threading

import torch
import torch.utils.dlpack

cuda = c.CDLL("libcuda.so.1")
capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
thread = threading.local()


def is_cuda(tensor):
    return tensor.dtype == torch.float32


def to_dlpack(tensor, plain=torch._C._to_dlpack):
    capsule = plain(tensor)
    if is_cuda(tensor):
        c.c_int32.from_address(capsule_pointer(capsule, b"dltensor") + 8).value = 2
    return capsule


class Stream:
    device, cuda_stream = torch.device("cpu"), 0

    def __init__(self, device=None, priority=None):
        if priority is not None:
            context, handle = c.c_void_p(), c.c_void_p()
            cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0)
            cuda.cuCtxSetCurrent(context)
            cuda.cuStreamCreate(c.byref(handle), 1)
            self.cuda_stream = handle.value

    def record_event(self):
        return self

    def synchronize(self):
        pass


def current_stream(device=None):
    return getattr(thread, "stream", Stream())


@contextlib.contextmanager
def on_stream(stream):
    earlier, thread.stream = current_stream(), stream
    try:
        yield
    finally:
        thread.stream = earlier


def on_host(make):
    def made(*arguments, device=None, **options):
        return make(*arguments, device=None if device == "cuda" else device, **options)

    return functools.wraps(make)(made)


def install():
    """Must come before ringfuse is imported."""
    cuda.double_set(b"host tensors", c.c_uint64(1))
    torch._C._to_dlpack = torch.utils.dlpack.to_dlpack = to_dlpack
    torch._C._cuda_getCurrentRawStream = lambda device: current_stream().cuda_stream
    torch.Tensor.is_cuda = property(is_cuda)
    torch.Tensor.is_cpu = property(lambda tensor: not is_cuda(tensor))
    torch.Tensor.get_device = lambda tensor: 0 if is_cuda(tensor) else -1
    torch.Tensor.cuda = lambda tensor, device=None: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.ones, torch.zeros = on_host(torch.ones), on_host(torch.zeros)
    torch.cuda.Stream, torch.cuda.stream, torch.cuda.current_stream = (
        Stream,
        on_stream,
        current_stream,
    )
    torch.cuda.set_stream = functools.partial(setattr, thread, "stream")
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.is_current_stream_capturing = lambda: False
    plain = torch.futures.Future.__init__
    torch.futures.Future.__init__ = lambda future, devices=None: plain(future)
    torch.cuda.get_device_capability = lambda device: (9, 0)
