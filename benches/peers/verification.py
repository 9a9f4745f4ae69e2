"""Times what the verification of replicas adds to a step of `DistributedOptimizer`.

usage: ringfuse run -np 2 python verification.py [wide|narrow|tiny]

The verification is part of `synchronize`. Two copies of a model take turns, one with it and one
without, so that a drifting machine affects both alike. Each figure is the mean over whole
rotations, since the parameters differ in size, and the median of several such means.
"""

import statistics
import sys
import time

import torch
from torch import nn

import ringfuse.torch as hvd

ROTATION = 96
# The width, the layers, the samples in a minibatch, and the rotations that are timed.
MODELS = {"wide": (512, 6, 4, 3), "narrow": (64, 24, 4, 5), "tiny": (8, 1, 1, 31)}


class Run:
    def __init__(self, width: int, layers: int, samples: int, verify: bool) -> None:
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
        self.model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.batch = torch.randn(samples, 32, width)
        plain = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.optimizer = hvd.DistributedOptimizer(plain, verify=verify)

    def step(self) -> tuple[float, float]:
        """The seconds of the whole step, and of its `synchronize`."""
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        hvd.barrier()
        before = time.perf_counter()
        self.optimizer.synchronize()
        after = time.perf_counter()
        with self.optimizer.skip_synchronize():
            self.optimizer.step()
        return time.perf_counter() - start, after - before


def main() -> None:
    width, layers, samples, rotations = MODELS[sys.argv[1] if len(sys.argv) > 1 else "wide"]
    hvd.init()
    torch.set_num_threads(1)
    verified, unverified = (Run(width, layers, samples, verify) for verify in (True, False))
    verified.step(), unverified.step()
    steps, costs = [], []
    for _ in range(rotations):
        pairs = [(verified.step(), unverified.step()) for _ in range(ROTATION)]
        steps.append(statistics.mean(without[0] for _, without in pairs))
        costs.append(statistics.mean(with_it[1] - without[1] for with_it, without in pairs))
    step, cost = statistics.median(steps), statistics.median(costs)
    if hvd.rank() == 0:
        print(f"step {step * 1e3:.2f} ms, verification {cost * 1e6:.0f} µs, {cost / step:.2%}")


if __name__ == "__main__":
    main()
