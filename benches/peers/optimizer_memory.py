"""Prints each rank's peak memory in a few steps of AdamW on the model of train_step.py.

usage: optimizer_memory.py {ringfuse|sharded}
"""

import resource
import sys

import torch
from train_step import new_model, step_seconds, with_horovod

torch.set_num_threads(1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
rank, model, optimizer = with_horovod(sys.argv[1], new_model(), torch.optim.AdamW)
step_seconds(model, optimizer)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(f"rank {rank} has used {(peak - before) >> 10} MiB beyond what PyTorch itself takes")
