"""A DDP job whose last rank is killed in the first attempt. Its argument is the checkpoint."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

checkpoint, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("ringfuse")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
first_step = 0
if checkpoint.exists():
    first_step, weights = torch.load(checkpoint)
    model.load_state_dict(weights)
for step in range(first_step, 6):
    model.zero_grad()
    model(torch.ones(4)).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad
    if dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict()), checkpoint)
    dist.barrier()
    if (attempt, step, dist.get_rank()) == (0, 2, dist.get_world_size() - 1):
        os.kill(os.getpid(), signal.SIGKILL)
print(f"attempt {attempt} has gone from step {first_step} to the end")
dist.destroy_process_group()
