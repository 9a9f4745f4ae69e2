"""A small model, and the one process that its training on several ranks must equal."""

import contextlib
import importlib

import torch
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

import ringfuse.torch as hvd


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


def loss_of(model, step, rank):
    return model(torch.arange(8.0).reshape(2, 4).add(3 * step + rank).sin()).square().mean()


def mean_loss(model, step):
    return sum(loss_of(model, step, rank) for rank in range(hvd.size())) / hvd.size()


def assert_equal_on_all_ranks(model):
    own = torch.cat([each.detach().flatten() for each in model.parameters()])
    assert (hvd.allgather(own[None]) == own).all()


def assert_like(model, reference, **tolerance):
    assert_close(model.state_dict(), reference.state_dict(), **tolerance)
    assert_equal_on_all_ranks(model)


def pair(make, **options):
    model, reference = network(), network()
    optimizer = hvd.DistributedOptimizer(
        make(model.parameters()), model.named_parameters(), **options
    )
    return model, optimizer, reference, make(reference.parameters())


def sgd(parameters):
    return SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def compiled_autograd(compiler=lambda graph: graph):
    """By default it runs the captured graph as it is. Old releases keep their plain autograd."""
    if torch.__version__ < "2.6":
        return contextlib.nullcontext()
    return importlib.import_module("torch._dynamo.compiled_autograd")._enable(compiler)


def scaler_for(model):
    """A GradScaler for the model's device."""
    if next(model.parameters()).is_cuda:
        return torch.cuda.amp.GradScaler(init_scale=1024.0)
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler("cpu", init_scale=1024.0)
    return CpuScaler()


class CpuScaler(torch.cuda.amp.GradScaler):
    """Does the arithmetic of a GradScaler, for a PyTorch in which that needs a GPU."""

    def __init__(self):
        super().__init__(enabled=False)
        self.factor, self.has_overflowed = 1024.0, None

    def is_enabled(self):
        return True

    def get_scale(self):
        return self.factor

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor = state["factor"]

    def scale(self, loss):
        return loss * self.factor

    @torch.no_grad()
    def unscale_(self, optimizer):
        super().unscale_(optimizer)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        grads = [each.grad.div_(self.factor) for each in parameters if each.grad is not None]
        self.has_overflowed = not all(grad.isfinite().all() for grad in grads)

    def step(self, optimizer):
        if self.has_overflowed is None:
            self.unscale_(optimizer)
        if not self.has_overflowed:
            optimizer.step()

    def update(self):
        self.factor, self.has_overflowed = self.factor / (1 + self.has_overflowed), None
