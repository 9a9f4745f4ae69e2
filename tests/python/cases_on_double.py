"""Runs cases of tests/gpu one after another, on tensors that only pass for CUDA tensors."""

import pathlib
import sys

import pretend_cuda
import torch.distributed as dist

pretend_cuda.install()
sys.path.append(str(pathlib.Path(__file__).parents[1] / "gpu"))

import torch_cases  # noqa: E402
import torch_stream_cases  # noqa: E402

import ringfuse.torch  # noqa: E402, F401

dist.init_process_group("ringfuse")
dist.init_process_group = lambda backend: None
for name in sys.argv[1:]:
    (getattr(torch_cases, name, None) or getattr(torch_stream_cases, name))()
assert pretend_cuda.cuda.double_get(b"nccl kernels of other threads") > 0, "nothing went ahead"
dist.destroy_process_group()
print("all cases have passed")
