"""Captures the calls of both fronts in a graph of the double, and replays it.

PyTorch's own operators compute on the host here, so the graph has only ringfuse's kernels.
"""

import ctypes as c

import pretend_cuda
import torch
import torch.distributed as dist
from pretend_cuda import cuda

pretend_cuda.install()

import ringfuse.torch as hvd  # noqa: E402


def current_handle():
    return c.c_void_p(torch.cuda.current_stream().cuda_stream)


def is_capturing():
    status = c.c_uint32()
    cuda.cuStreamIsCapturing(current_handle(), c.byref(status))
    return bool(status.value)


def calls():
    dist.all_reduce(total)
    work = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True)
    is_callback_captured = work.get_future().then(lambda _: is_capturing()).wait()
    work.wait()
    assert is_callback_captured == is_capturing()
    dist.all_gather_into_tensor(gathered, own)
    hvd.synchronize(hvd.broadcast_async_(of_root, 1))
    optimizer.zero_grad()
    weights.square().sum().backward()
    optimizer.step()
    return hvd.allreduce(own), hvd.allgather(own), weights.grad


dist.init_process_group("ringfuse")
hvd.init()
total, largest, own, of_root, gathered = (torch.ones(length) for length in (4, 4, 4, 4, 8))
weights = torch.nn.Parameter(torch.ones(4))
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weights], 0.0))
torch.cuda.set_stream(torch.cuda.Stream(priority=0))
torch.cuda.is_current_stream_capturing = is_capturing
for _ in range(4):
    calls()

graph, instance, global_mode = c.c_void_p(), c.c_void_p(), 0
cuda.cuStreamBeginCapture_v2(current_handle(), global_mode)
average, rows, gradient = calls()
assert cuda.cuStreamEndCapture(current_handle(), c.byref(graph)) == 0
cuda.cuGraphInstantiateWithFlags(c.byref(instance), graph, c.c_uint64(0))

for turn in (1, 2):
    for each in (total, largest, own, of_root, gradient):
        each.fill_(turn + 10 * hvd.rank())
    cuda.cuGraphLaunch(instance, current_handle())
    cuda.cuStreamSynchronize(current_handle())
    assert total.unique().tolist() == [2 * turn + 10]
    assert largest.unique().tolist() == of_root.unique().tolist() == [turn + 10]
    assert average.unique().tolist() == gradient.unique().tolist() == [turn + 5]
    assert gathered.tolist() == rows.tolist() == [turn] * 4 + [turn + 10] * 4
    calls()
dist.destroy_process_group()
print("all replays are right")
