"""Autograd hooks that send gradients during a backward pass, and wait for them at its end."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakTensorKeyDictionary

from ..._horovod.process_sets import ProcessSet, added, communicator
from ..._native import BackwardPass, GradientHook, IncomingGradientHook, Members, unshare_gradient
from .._guard import refuse_tracing
from .gradient import Gradient

# Small gradients are sent in runs of about this size. The code that sends them then stays in the
# processor's caches from one gradient to the next.
BYTES_PER_SEND = 256 << 10

hooks = WeakTensorKeyDictionary()
# The running passes, by the id of autograd's graph task. The task's final callback keeps each
# alive.
_passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
# For each pass of compiled autograd, the hooks that it has yet to call.
_awaited: weakref.WeakKeyDictionary[BackwardPass, set[GradientHook]] = weakref.WeakKeyDictionary()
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
    place = 0

    def find_pass(hook: GradientHook, own: Tensor) -> BackwardPass | None:
        # Compiled autograd runs its graph in place of autograd's nodes.
        if torch._C._current_autograd_node() is None:
            _after_compiled_accumulation(hook, own, place)
            return None
        return _running_pass()

    # A lazy parameter has no size yet, and may become large.
    size = sys.maxsize if is_lazy(parameter) else parameter.numel() * parameter.element_size()
    hook = hooks[parameter] = GradientHook(Gradient(parameter), size, find_pass)
    # A lazy module's parameter refuses these calls, but keeps its hooks once it has a shape.
    with torch._C.DisableTorchFunction():
        if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
            # PyTorch gives no hook to a frozen parameter, but the program may unfreeze it later.
            requires_grad = parameter.requires_grad
            parameter.requires_grad = True
            parameter.register_hook(IncomingGradientHook(hook))
            place = parameter.register_post_accumulate_grad_hook(hook).id
            parameter.requires_grad = requires_grad
            # An earlier pass may have made a gradient. Unlike a script's views, that has no base.
            if getattr(parameter.grad, "_base", None) is None:
                unshare_gradient(parameter)
    return hook


def _running_pass() -> BackwardPass:
    task = torch._C._current_graph_task_id()
    with _passes_lock:
        running = _passes.get(task)
        if running is None:
            running = _passes[task] = BackwardPass(own_sets(), BYTES_PER_SEND)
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
    if not following:
        _reduce(ended)


def _reduce(ended: BackwardPass) -> None:
    # A script may have put a parameter into `param_groups`, whose gradient it is about to clip.
    for reducer in ended.reducers():
        if stepper := reducer.stepper():
            stepper.follow_parameters()
    if ended.end():
        refuse_tracing("the backward pass of a DistributedOptimizer")
        ended.reduce()


def _after_compiled_accumulation(hook: GradientHook, parameter: Any, place: int) -> None:
    """Compiled autograd drops final callbacks, so its pass ends at the last of our parameters."""
    if list(parameter._post_accumulate_grad_hooks)[-1] != place:
        raise RuntimeError(
            "under compiled autograd, a hook from register_post_accumulate_grad_hook must be "
            "registered before the parameter is first given to a DistributedOptimizer"
        )
    running = _running_pass()
    if running not in _awaited:
        _awaited[running] = {hooks[each] for each in list(hooks) if _will_accumulate(each)}
    hook.add_to(running)
    _awaited[running].discard(hook)
    if not _awaited[running]:
        _reduce(running)


def _will_accumulate(parameter: Any) -> bool:
    if is_lazy(parameter) or not (parameter.is_leaf and parameter.requires_grad):
        return False
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    return torch._C._will_engine_execute_node(node)
