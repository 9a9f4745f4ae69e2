"""An optimizer's backward passes on several threads, and after an interrupt."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ringfuse.torch as hvd


def weights_and_optimizer(name, **options):
    weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
    named = [(f"{name} {index}", weight) for index, weight in enumerate(weights)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), named, **options)
    backward(weights)
    optimizer.step()
    optimizer.zero_grad()
    return weights, optimizer


def backward(weights):
    (torch.cat(weights).sum() * (2 * hvd.rank())).backward()


def test_a_backward_pass_may_begin_while_another_thread_waits_at_the_end_of_its_own(size, several):
    class Slow(hvd.Compression.none):
        @staticmethod
        def decompress(tensor, _):
            if is_armed:
                is_waiting.set()
                assert has_begun.wait(60)
            return tensor

    is_armed, is_waiting, has_begun = False, threading.Event(), threading.Event()
    first, first_optimizer = weights_and_optimizer("first", compression=Slow)
    second, second_optimizer = weights_and_optimizer("second")
    is_armed, seen = True, []

    def note(_):
        seen.append(None)
        if len(seen) == len(second):
            has_begun.set()

    for weight in second:
        weight.register_post_accumulate_grad_hook(note)
    with ThreadPoolExecutor() as threads:
        other = threads.submit(backward, first)
        assert is_waiting.wait(60)
        backward(second)
        other.result()
    assert [weight.grad.item() for weight in first + second] == [size - 1] * 4
    first_optimizer.step()
    second_optimizer.step()


def test_an_interrupt_in_the_sending_of_a_gradient_is_raised_once(size, several):
    class Interrupted(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            if interrupts:
                raise interrupts.pop()
            return tensor, None

    interrupts = []
    weights, optimizer = weights_and_optimizer("interrupted", compression=Interrupted)
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        backward(weights)
    optimizer.zero_grad()
    backward(weights)
    assert [weight.grad.item() for weight in weights] == [size - 1] * 2
    optimizer.step()
