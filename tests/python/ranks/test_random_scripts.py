"""Seeded random scripts. Each runs on the ranks and as one process, and the two must agree.

The actions come from PyTorch's documentation of optimizers, schedulers, modules and autograd.
TEST_SCRIPTS sets how many scripts run.
"""

import copy
import functools
import os
import pickle
import random
import warnings

import pytest
import torch
from models import assert_equal_on_all_ranks
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ringfuse.torch as hvd

OPTIMIZERS = [
    functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    functools.partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    functools.partial(optim.Adam, eps=1e-3, amsgrad=True),
    functools.partial(optim.AdamW, eps=1e-3, foreach=True),
    functools.partial(optim.RMSprop, eps=1e-3, centered=True),
    functools.partial(optim.NAdam, eps=1e-3),
    optim.Adadelta,
    optim.ASGD,
]
SCHEDULERS = [
    lambda it: lr_scheduler.StepLR(it, 2, 0.7),
    lambda it: lr_scheduler.CosineAnnealingLR(it, 7),
    lambda it: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(it, 0.9)]),
    lambda it: swa_utils.SWALR(it, 0.01),
]


class Script:
    """Each public method is an action. `ranks` are those whose losses this process computes."""

    def __init__(self, seed, is_distributed):
        self.random, self.is_distributed = random.Random(seed), is_distributed
        self.ranks = [hvd.rank()] if is_distributed else range(hvd.size())
        self.op = self.random.choice([hvd.Average, hvd.Sum, hvd.ActiveAverage])
        self.scale = 1 if is_distributed or self.op == hvd.Sum else 1 / hvd.size()
        torch.manual_seed(seed)
        self.model = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)).double()
        self.kept, self.seen, self.saved = [], [], None
        self.new_optimizer()

    def _loss(self, is_checkpointed=False):
        """Each rank goes through other layers, and may use one twice."""
        seed, total = self.random.random(), 0
        for rank in self.ranks:
            own = random.Random(f"{seed} {rank}")
            values = torch.tensor([own.random() for _ in range(3)]).double().requires_grad_()
            for layer in own.choices(self.model, k=own.randint(1, 3)):
                in_segment = own.random() < 0.5 and is_checkpointed
                values = (
                    checkpoint(layer, values, use_reentrant=True) if in_segment else layer(values)
                ).tanh()
            # Every rank's pass reaches the optimizer.
            total = total + (values + self.model[0].bias).square().mean()
        return total * self.scale

    def _wrap(self, plain):
        options = {
            "named_parameters": self.random.choice([None, list(self.model.named_parameters())]),
            "groups": self.random.choice([None, None, 2]),
            "backward_passes_per_step": self.random.choice([1, 1, 2]),
        }
        self.passes_per_step = options["backward_passes_per_step"]
        self.optimizer = plain
        if self.is_distributed:
            self.optimizer = hvd.DistributedOptimizer(plain, op=self.op, **options)

    def _before_reading_gradients(self):
        """The one thing that a script must add, and only if it has asked for local passes."""
        if self.is_distributed and self.passes_per_step > 1:
            self.optimizer.synchronize()

    def new_optimizer(self):
        if hasattr(self, "optimizer") and hvd.rank() == 0:
            self.kept.append(self.optimizer)
        self.model.zero_grad()
        plain = self.random.choice(OPTIMIZERS)(self.model[:3].parameters(), lr=0.05)
        make_scheduler, is_made_first = self.random.choice(SCHEDULERS), self.random.random() < 0.5
        self.scheduler = make_scheduler(plain) if is_made_first else None
        self._wrap(plain)
        self.scheduler, self.saved = self.scheduler or make_scheduler(self.optimizer), None

    def _trained(self):
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def add_group(self):
        if len(self.optimizer.param_groups) == 1:
            self.model[3].zero_grad()
            self.optimizer.add_param_group({"params": self.model[3].parameters(), "lr": 0.02})
            self.scheduler, self.saved = SCHEDULERS[0](self.optimizer), None

    def backward(self):
        self._loss(is_checkpointed=self.random.random() < 0.3).backward()

    def backward_twice_through_one_graph(self):
        loss = self._loss()
        loss.backward(retain_graph=True)
        (loss / 2).backward()

    def backward_to_some_inputs(self):
        self._loss().backward(inputs=[self.model[0].bias])

    def functional_gradient(self):
        torch.autograd.grad(self._loss(), [self.model[0].bias])

    def assign_gradient(self):
        self.optimizer.zero_grad()
        [self.model[0].bias.grad] = (
            it.clone() for it in torch.autograd.grad(self._loss(), [self.model[0].bias])
        )
        self.optimizer.step()

    def step(self):
        self.optimizer.step()

    def step_with_closure(self):
        def closure():
            self.optimizer.zero_grad()
            self.backward()

        self.optimizer.step(closure=closure)

    def zero_grad(self):
        self.random.choice([self.optimizer, self.model]).zero_grad(self.random.random() < 0.5)

    def clip_and_step(self):
        self.backward()
        self._before_reading_gradients()
        self.seen.append(nn.utils.clip_grad_norm_(self._trained(), 0.1))
        if self.random.random() < 0.3:
            self.backward()
        self.optimizer.step()

    def schedule(self):
        self.scheduler.step()

    def set_rate(self):
        self.optimizer.param_groups[0]["lr"] = self.random.uniform(0.01, 0.1)

    def freeze_or_unfreeze(self):
        self.random.choice(self.model[1:]).requires_grad_(self.random.random() < 0.5)

    def save_or_load(self):
        if self.saved is None:
            self.saved = copy.deepcopy([it.state_dict() for it in (self.model, self.optimizer)])
        else:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))

    def go_on_with_a_copy(self):
        duplicate = self.random.choice([copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
        self.model.zero_grad()
        self.model, plain = duplicate((self.model, self.optimizer))
        self._wrap(plain)
        self.scheduler = SCHEDULERS[0](self.optimizer)

    def add_step_hook(self):
        seen = self.seen
        self.optimizer.register_step_pre_hook(lambda *_: seen.append(torch.zeros(())))

    def average_weights(self):
        averaged = swa_utils.AveragedModel(self.model)
        averaged.update_parameters(self.model)
        self.seen.append(averaged.module[0].bias.detach().clone())


ACTIONS = [name for name in vars(Script) if name[0] != "_"]
ACTIONS += ["backward", "step", "zero_grad"] * 3


def run(seed, is_distributed):
    script, actions = Script(seed, is_distributed), random.Random(seed).choices(ACTIONS, k=30)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for action in [*actions, "step"]:
            getattr(script, action)()
    return script, actions, [str(each.message) for each in caught]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SCRIPTS", "25"))))
def test_a_random_script_equals_one_process(seed):
    expected, actions, expected_warnings = run(seed, is_distributed=False)
    print(actions)
    ours, _, our_warnings = run(seed, is_distributed=True)

    assert our_warnings == expected_warnings
    assert_close(ours.seen, expected.seen)
    assert_close(ours.model.state_dict(), expected.model.state_dict())
    assert_close(ours.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])
    assert_equal_on_all_ranks(ours.model)
