"""Exchanges a model's gradients through ringfuse and through torch.distributed, both over NCCL.

usage: torchrun --standalone --nproc-per-node 2 compare_with_torch.py FILE [cpu]

FILE has the number of elements of each gradient. The averages must agree, and rank 0 prints the
times. With `cpu`, the tensors stay on the host and Gloo stands in for NCCL, to test this script.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ringfuse.torch as hvd


def with_ringfuse(gradients):
    handles = [hvd.allreduce_async_(each, name=str(at)) for at, each in enumerate(gradients)]
    for handle in handles:
        hvd.synchronize(handle)


def with_torch_one_by_one(gradients):
    for work in [dist.all_reduce(each, async_op=True) for each in gradients]:
        work.wait()
    torch._foreach_div_(gradients, dist.get_world_size())


def with_torch_in_one_buffer(gradients):
    flat = torch.cat(gradients)
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    torch._foreach_copy_(gradients, flat.split([len(each) for each in gradients]))


def main():
    is_on_gpu, rank = sys.argv[2:] != ["cpu"], int(os.environ["RANK"])
    is_shared = is_on_gpu and torch.cuda.device_count() < int(os.environ["WORLD_SIZE"])
    if is_shared:
        # NCCL refuses two ranks on one GPU, unless it believes that they are on two hosts.
        os.environ.update(NCCL_HOSTID=f"process-{rank}", NCCL_NET="Socket")
    if is_on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl" if is_on_gpu else "gloo")
    hvd.init()
    torch.manual_seed(rank)
    lengths = map(int, Path(sys.argv[1]).read_text().split())
    own = [torch.randn(length, device="cuda" if is_on_gpu else "cpu") for length in lengths]

    def drain():
        """The two libraries must never have kernels in flight at the same time."""
        if is_on_gpu:
            torch.cuda.synchronize()

    results = []
    for exchange in (with_ringfuse, with_torch_one_by_one, with_torch_in_one_buffer):
        seconds = []
        for _ in range(7):
            gradients = [each.clone() for each in own]
            drain()
            hvd.barrier()
            start = time.perf_counter()
            exchange(gradients)
            drain()
            seconds.append(time.perf_counter() - start)
        results.append(gradients)
        torch.testing.assert_close(gradients, results[0])
        if rank == 0:
            note = " (the ranks share a GPU, so this says nothing about speed)" * is_shared
            print(f"{exchange.__name__}: {statistics.median(seconds[2:]) * 1e3:.2f} ms{note}")
    hvd.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
