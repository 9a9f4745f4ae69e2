"""Autograd hooks that send gradients during a backward pass, and wait for them at its end."""

from __future__ import annotations

import functools
import threading
import weakref

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from ..._horovod.process_sets import ProcessSet, added, communicator
from ..._native import BackwardPass, GradientHook, Members
from .._guard import refuse_tracing
from .gradient import Gradient

hooks = WeakTensorKeyDictionary()
# The running passes, by the id of autograd's graph task. The task's final callback keeps each
# alive.
_passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
# Autograd has a thread for each device.
_passes_lock = threading.RLock()


def members_of(process_set: ProcessSet) -> Members:
    comm, number = communicator(process_set), process_set.process_set_id or 0
    return Members(process_set, comm, process_set.ranks, number, process_set._epoch)


def own_sets() -> list[Members]:
    return [members_of(each) for each in added.values() if each._comm is not None]


def hook_of(parameter: Tensor) -> GradientHook:
    """The parameter's one hook, which autograd calls from the first call of this on."""
    if parameter in hooks:
        return hooks[parameter]
    hook = hooks[parameter] = GradientHook(Gradient(parameter))

    @unserializable_hook
    @torch._disable_dynamo
    def before(_: Tensor) -> None:
        hook.before_accumulation()

    @unserializable_hook
    @torch._disable_dynamo
    def after(_: Tensor) -> None:
        hook.after_accumulation(_running_pass())

    # A lazy module's parameter refuses these calls, but keeps its hooks once it has a shape.
    with torch._C.DisableTorchFunction():
        if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
            # PyTorch gives no hook to a frozen parameter, but the program may unfreeze it later.
            requires_grad = parameter.requires_grad
            parameter.requires_grad = True
            parameter.register_hook(before)
            parameter.register_post_accumulate_grad_hook(after)
            parameter.requires_grad = requires_grad
    return hook


def _running_pass() -> BackwardPass:
    task = torch._C._current_graph_task_id()
    with _passes_lock:
        running = _passes.get(task)
        if running is None:
            running = _passes[task] = BackwardPass(own_sets())
            Variable._execution_engine.queue_callback(functools.partial(_end, running))
    return running


@torch._disable_dynamo
def _end(ended: BackwardPass) -> None:
    """A pass that another has called, as a reentrant checkpoint does, goes on in that one."""

    def absorb(_: object) -> None:
        for handle in handles:
            handle.remove()
        _running_pass().absorb(ended)

    caller = torch._C._current_autograd_node()
    following = [node for node, _ in caller.next_functions if node] if caller else []
    handles = [node.register_prehook(absorb) for node in following]
    if not following and ended.end():
        refuse_tracing("the backward pass of a DistributedOptimizer")
        ended.reduce()
