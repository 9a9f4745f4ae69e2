"""Trains a small network on handwritten digits. The ranks have different numbers of batches.

    ringfuse run -np 4 python examples/pytorch_digits.py

mpirun, srun and torchrun can start it too. Only the lines with `hvd` differ from a script for one
process.
"""

from pathlib import Path

import torch
from torch import nn

import ringfuse.torch as hvd

EPOCHS, BATCH = 20, 16


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    device = torch.device("cpu")
    if torch.cuda.device_count() >= hvd.local_size():
        device = torch.device("cuda", hvd.local_rank())
        torch.cuda.set_device(device)

    lines = (Path(__file__).parent / "data" / "digits.csv").read_text().split()
    rows = torch.tensor(
        [[int(field) for field in line.split(",")] for line in lines], device=device
    )
    is_held_out = torch.arange(len(rows), device=device) % 5 == 0
    shard = rows[~is_held_out][hvd.rank() :: hvd.size()]

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    adam = torch.optim.Adam(model.parameters(), lr=0.005)
    optimizer = hvd.DistributedOptimizer(adam, model.named_parameters())

    for epoch in range(EPOCHS):
        # Higher ranks take larger batches, and so run out of them first.
        for batch in shard[torch.randperm(len(shard))].split(BATCH + hvd.rank()):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch[:, :64] / 16), batch[:, 64])
            loss.backward()
            optimizer.step()
        # A rank that ran out of batches early has missed steps, and gets the newest weights here.
        hvd.join_and_sync(model, optimizer)
        mean_loss = hvd.allreduce(loss.detach(), name="loss")
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1:2}/{EPOCHS}  loss {mean_loss:.4f}")

    held_out = rows[is_held_out]
    accuracy = (model(held_out[:, :64] / 16).argmax(1) == held_out[:, 64]).float().mean()
    if hvd.rank() == 0:
        print(f"{hvd.size()} ranks\ntest accuracy {accuracy:.3f}")
    assert accuracy >= 0.95


if __name__ == "__main__":
    main()
