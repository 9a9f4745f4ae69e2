"""The actions of a random training script, which runs on the ranks and as one process.

They come from PyTorch's documentation of optimizers, schedulers, modules and autograd.
"""

import collections
import contextlib
import copy
import functools
import pickle
import random

import torch
from models import compiled_autograd
from torch import nn, optim
from torch.nn.utils import parametrize, prune
from torch.optim import lr_scheduler, swa_utils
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
        # Phrases of the errors for which the script has given cause.
        self.refusals = []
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
            # The gradients of these biases are views of the buffer that `values` gets next.
            if own.random() < 0.3:
                biases = [layer.bias for layer in own.sample(list(self.model), 2)]
                values = (torch.cat([values, values.sin()]) + torch.cat(biases)).view(2, 3)
            # Every rank's pass reaches the optimizer.
            total = total + (values + self.model[0].bias).square().mean()
        return total * self.scale

    def _wrap(self, plain):
        options = {
            "named_parameters": self.random.choice([None, list(self.model.named_parameters())]),
            "groups": self.random.choice([None, None, 2]),
            "backward_passes_per_step": self.random.choice([1, 1, 2]),
            # This SGD overwrites the gradients, which under sharding it does only to a share.
            "shard": self.random.random() < 0.4 and not _overwrites_gradients(plain),
        }
        self.passes_per_step = options["backward_passes_per_step"]
        self.is_sharded = options["shard"] and self.is_distributed
        self.optimizer = plain
        if self.is_distributed:
            self.optimizer = hvd.DistributedOptimizer(plain, op=self.op, **options)

    def _is_careless(self, refusal):
        """Now and then a script leaves out what it must add, and may then be refused."""
        is_careless = self.random.random() < 0.1
        self.refusals += [refusal] if is_careless else []
        return is_careless

    def _before_reading_gradients(self):
        if self.is_distributed and self.passes_per_step > 1:
            self.optimizer.synchronize()

    def _before_changing_gradients(self):
        if not self._is_careless("before they were reduced"):
            self._before_reading_gradients()

    def _consolidate(self):
        if self.is_sharded:
            self.optimizer.consolidate_state_dict()

    def _before_using_whole_state(self):
        if not self._is_careless("consolidate_state_dict"):
            self._consolidate()

    def _trained(self):
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def _moments(self, parameter):
        state = self.optimizer.state.get(parameter, {})
        return [state[key] for key in state if key not in ("step", "eta", "mu", "mu_product")]

    def _layer(self):
        """Any layer but the first, which every pass must reach."""
        return self.random.choice(self.model[1:])

    # Backward passes

    def backward(self):
        self._loss(is_checkpointed=self.random.random() < 0.3).backward()

    def backward_twice_through_one_graph(self):
        loss = self._loss()
        loss.backward(retain_graph=True)
        (loss / 2).backward()

    def backward_to_some_inputs(self):
        self._loss().backward(inputs=[self.model[0].bias])

    def compiled_backward(self):
        loss = self._loss()
        with compiled_autograd() if self.is_distributed else contextlib.nullcontext():
            loss.backward()
        self._before_reading_gradients()
        self.seen.append(self.model[0].bias.grad.clone())

    def functional_gradient(self):
        torch.autograd.grad(self._loss(), [self.model[0].bias])

    def step_on_one_buffer_for_two_gradients(self):
        self.model.zero_grad()
        first, second = (layer.bias[None] for layer in self.model[:2])
        (sum((first + second + rank).square().sum() for rank in self.ranks) * self.scale).backward()
        self.optimizer.step()
        self.model.zero_grad()

    # Changes of the gradients

    def assign_gradient(self):
        self.optimizer.zero_grad()
        [self.model[0].bias.grad] = (
            it.clone() for it in torch.autograd.grad(self._loss(), [self.model[0].bias])
        )
        self.optimizer.step()

    def keep_gradients_in_one_buffer(self):
        self.optimizer.zero_grad()
        trained = [each for each in self._trained() if each.requires_grad]
        flat = torch.zeros(sum(each.numel() for each in trained)).double()
        for each, part in zip(trained, flat.split([each.numel() for each in trained])):
            each.grad = part.view(each.shape)
        self.backward()
        self.backward()
        self.seen.append(flat.clone())

    def zero_grad(self):
        self.random.choice([self.optimizer, self.model]).zero_grad(self.random.random() < 0.5)

    def clip_and_step(self):
        self.backward()
        self._before_changing_gradients()
        self.seen.append(nn.utils.clip_grad_norm_(self._trained(), 0.1))
        if self.random.random() < 0.3:
            self.backward()
        self.optimizer.step()

    def clamp_through_data_and_step(self):
        self.backward()
        self._before_reading_gradients()
        self.model[0].bias.grad.data.clamp_(-0.1, 0.1)
        self.optimizer.step()

    def add_noise_and_step(self):
        self.backward()
        self._before_reading_gradients()
        self.model[0].bias.grad += sum(self.ranks) / len(self.ranks)
        self.optimizer.step()

    # Steps

    def step(self):
        self.optimizer.step()

    def step_with_closure(self):
        def closure():
            self.optimizer.zero_grad()
            self.backward()

        self.optimizer.step(closure=closure)

    def add_step_hook(self):
        seen = self.seen
        self.optimizer.register_step_pre_hook(lambda *_: seen.append(torch.zeros(())))

    # Changes of the optimizer

    def new_optimizer(self):
        if hasattr(self, "optimizer") and hvd.rank() == 0:
            self.kept.append(self.optimizer)
        self.model.zero_grad()
        # An optimizer that has never stepped keeps the parameters that the new one does not take.
        if hasattr(self, "optimizer"):
            self.optimizer.step()
        plain = self.random.choice(OPTIMIZERS)(self.model[:3].parameters(), lr=0.05)
        make_scheduler, is_made_first = self.random.choice(SCHEDULERS), self.random.random() < 0.5
        self.scheduler = make_scheduler(plain) if is_made_first else None
        self._wrap(plain)
        self.scheduler, self.saved = self.scheduler or make_scheduler(self.optimizer), None

    def add_or_remove_group(self):
        trained = set(self._trained())
        if len(self.optimizer.param_groups) > 1:
            for each in self.optimizer.param_groups.pop()["params"]:
                self.optimizer.state.pop(each, None)
        elif new := [each for each in self.model[3].parameters() if each not in trained]:
            self.model[3].zero_grad()
            self.optimizer.add_param_group({"params": new, "lr": 0.02})
        self.scheduler, self.saved = SCHEDULERS[0](self.optimizer), None

    def reorder_parameters(self):
        self.optimizer.param_groups[0]["params"].reverse()
        self.saved = None

    def schedule(self):
        self.scheduler.step()

    def set_option(self):
        group = self.random.choice(self.optimizer.param_groups)
        group[self.random.choice(["lr", "weight_decay"])] = self.random.uniform(0.01, 0.1)

    def clear_state(self):
        parameter, how = self.random.choice(self._trained()), self.random.randrange(4)
        if how == 0:
            self.optimizer.state.clear()
        elif how == 1:
            self.optimizer.state = collections.defaultdict(dict)
        elif how == 2:
            self.optimizer.state.pop(parameter, None)
        else:
            self.optimizer.state[parameter].clear()

    def reset_or_scale_moments(self):
        factor = self.random.choice([0, 0.5])
        for moment in self._moments(self.random.choice(self._trained())):
            moment.data.mul_(factor) if factor else moment.zero_()

    def replace_moments(self):
        parameter = self.random.choice(self._trained())
        make = self.random.choice(
            [torch.zeros_like, lambda it: it.to(it.device, copy=True), lambda _: parameter.data * 0]
        )
        moments, state = self._moments(parameter), self.optimizer.state.get(parameter, {})
        state.update({key: make(it) for key, it in state.items() if any(it is m for m in moments)})

    def reset_a_row_of_the_moments(self):
        self._before_using_whole_state()
        for moment in self._moments(self.random.choice(self._trained())):
            moment[1] = 0

    def save_or_load(self):
        if self.saved is None:
            self._before_using_whole_state()
            self.saved = copy.deepcopy([it.state_dict() for it in (self.model, self.optimizer)])
        else:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))

    def go_on_with_a_copy(self):
        duplicate = self.random.choice([copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
        self.model.zero_grad()
        self._before_using_whole_state()
        self.model, plain = duplicate((self.model, self.optimizer))
        if self._is_careless("Wrap it again"):
            plain.step()
        self._wrap(plain)
        self.scheduler = SCHEDULERS[0](self.optimizer)

    # Changes of the model

    def freeze_or_unfreeze(self):
        self._layer().requires_grad_(self.random.random() < 0.5)

    @torch.no_grad()
    def change_weights(self):
        layer = self._layer()
        self.random.choice([layer.reset_parameters, lambda: layer.bias.data.clamp_(-0.2, 0.2)])()

    def move_weights_to_other_memory(self):
        self._before_using_whole_state()
        parameters, how = list(self.model.parameters()), self.random.randrange(3)
        if how == 0:
            flat = torch.cat([each.detach().reshape(-1) for each in parameters])
            nn.utils.vector_to_parameters(flat, parameters)
        for each in parameters if how else []:
            each.data = each.data.t().contiguous().t() if how == 1 else each.data.clone()

    def replace_a_bias(self):
        layer, keeps_state = self._layer(), self.random.random() < 0.5
        old, layer.bias = layer.bias, nn.Parameter(layer.bias.detach() / 2)
        for group in self.optimizer.param_groups:
            group["params"] = [layer.bias if each is old else each for each in group["params"]]
        if (state := self.optimizer.state.pop(old, None)) and keeps_state:
            self.optimizer.state[layer.bias] = state
        self.saved = None

    def load_by_assignment(self):
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=True)
        self.new_optimizer()

    def prune_or_parametrize_for_a_step(self):
        layer, prunes = self._layer(), self.random.random() < 0.5
        if prunes:
            prune.custom_from_mask(layer, "weight", torch.eye(3))
        else:
            parametrize.register_parametrization(layer, "weight", nn.Tanh())
        self._loss().backward()
        self.optimizer.step()
        if prunes:
            prune.remove(layer, "weight")
        else:
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)

    def average_weights(self):
        averaged = swa_utils.AveragedModel(self.model)
        averaged.update_parameters(self.model)
        self.seen.append(averaged.module[0].bias.detach().clone())


def _overwrites_gradients(optimizer):
    return optimizer.defaults.get("nesterov") and optimizer.defaults.get("foreach")
