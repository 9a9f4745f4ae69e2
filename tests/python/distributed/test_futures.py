"""Waits, futures and their callbacks."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close


@pytest.fixture
def rank_0_first(rank, size):
    """The other ranks make the calls of a `with` block only when rank 0 has left its own."""

    @contextlib.contextmanager
    def block():
        if rank:
            dist.recv(torch.zeros(1), 0, tag=99)
        yield
        for other in range(1, size) if rank == 0 else []:
            dist.send(torch.zeros(1), other, tag=99)

    return block


def future_sum(value, length=1):
    return dist.all_reduce(torch.full((length,), value), async_op=True).get_future()


def test_a_waits_timeout_holds_beside_a_future_and_another_waiting_thread(rank, size, rank_0_first):
    with ThreadPoolExecutor() as threads:
        with rank_0_first():
            work = dist.all_reduce(tensor := torch.ones(4), async_op=True)
            future, waiting = work.get_future(), threads.submit(work.wait)
            if rank == 0:
                with pytest.raises(dist.DistBackendError, match="timed out after 0.05 s"):
                    work.wait(timedelta(seconds=0.05))
        assert work.wait() and future.done() and waiting.result()
    assert tensor.tolist() == future.value()[0].tolist() == [size] * 4


def test_a_callback_may_wait_for_a_later_calls_future(rank_0_first):
    with rank_0_first():
        total, count = future_sum(6.0, 3), future_sum(2.0)
        mean = total.then(lambda done: done.value()[0] / count.wait()[0])
    assert mean.wait().tolist() == [3] * 3


def test_callbacks_make_their_calls_in_the_order_of_their_futures(rank, size):
    def again(done):
        value = done.value()[0]
        # On each rank, another callback is the slow one.
        time.sleep(0.1 * (value.item() == size * (rank + 1)))
        return future_sum(value.item()).wait()[0].item()

    gate, values = torch.zeros(1), [torch.zeros(1) + number for number in (1, 2, 3)]
    # Nothing can end before all ranks have given their futures the callbacks.
    held = dist.irecv(gate, rank)
    dist.all_reduce(gate, async_op=True)
    futures = [dist.all_reduce(it, async_op=True).get_future().then(again) for it in values]
    dist.isend(torch.zeros(1), rank).wait()
    assert [each.wait() for each in futures] == [size**2 * number for number in (1, 2, 3)]
    held.wait()


def test_a_callback_that_waits_for_a_later_callbacks_call_ends_in_a_timeout(rank):
    group, gate = dist.new_group(), torch.zeros(1)
    # Nothing can end before this rank has given its futures the callbacks.
    held = dist.irecv(gate, rank)
    first, second = (dist.all_reduce(gate, group=group, async_op=True).get_future() for _ in "12")
    later = second.then(lambda _: (group.set_timeout(timedelta(seconds=0.2)), dist.barrier(group)))
    waiting = first.then(lambda _: later.wait())
    dist.isend(torch.zeros(1), rank).wait()
    with pytest.raises(RuntimeError, match="must not wait for a later callback"):
        waiting.wait()
    held.wait()
    dist.destroy_process_group(group)


def test_the_program_may_make_calls_while_a_callback_blocks(size, rank_0_first):
    has_called = threading.Event()
    with rank_0_first():
        future = future_sum(1.0)
        blocked = future.then(lambda _: has_called.wait()) if dist.get_rank() == 0 else future
    future.wait()
    assert future_sum(2.0).wait()[0].item() == 2 * size
    has_called.set()
    blocked.wait()


def test_a_wait_that_is_interrupted_anywhere_can_be_repeated(size):
    class Interrupt(BaseException):
        pass

    def interrupt_at(line):
        def trace(frame, event, _):
            nonlocal line
            if "ringfuse/torch" not in frame.f_code.co_filename:
                return None
            # Python runs a signal's handler at the start of a function, among other places.
            if event == "call" and (line := line - 1) == 0:
                raise Interrupt
            return trace

        return trace

    for line in range(1, 40):
        work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
        try:
            sys.settrace(interrupt_at(line))
            work.wait()
        except Interrupt:
            pass
        finally:
            sys.settrace(None)
        try:
            work.wait()
        except dist.DistBackendError as error:
            assert "a signal has interrupted" in str(error)
        else:
            assert tensor.tolist() == [size] * 2


def test_a_call_that_has_ended_keeps_no_tensor_alive():
    work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    work.wait()
    freed = threading.Event()
    weakref.finalize(tensor, freed.set)
    del work, tensor
    assert freed.wait(60)


def test_a_signals_handler_may_wait_for_the_call_whose_wait_it_interrupts(rank, size):
    def handler(*_):
        dist.isend(torch.ones(1), rank).wait()
        work.wait()
        seen.append(tensor.item())

    seen, work = [], dist.irecv(tensor := torch.zeros(1), rank)
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    work.wait()
    signal.signal(signal.SIGALRM, before)
    assert seen == [1]


def test_pending_receives_cost_no_threads(rank, size):
    future_sum(1.0).then(lambda _: None).wait()
    before, tensors = len(os.listdir("/proc/self/task")), [torch.zeros(1) for _ in range(100)]
    futures = [
        dist.irecv(it, (rank - 1) % size, tag=n).get_future() for n, it in enumerate(tensors)
    ]
    assert len(os.listdir("/proc/self/task")) <= before + 1
    dist.barrier()
    for tag in reversed(range(100)):
        dist.send(torch.full((1,), float(tag)), (rank + 1) % size, tag=tag)
    assert [future.wait()[0].item() for future in futures] == list(range(100))


def test_a_result_is_written_in_the_background_whatever_the_callers_mode(size, rank_0_first):
    with rank_0_first(), torch.inference_mode():
        tensor = torch.ones(4, 2).t()
        future = dist.all_reduce(tensor, async_op=True).get_future()
    future.wait()
    assert_close(tensor, torch.full((2, 4), float(size)))


def test_the_future_of_a_calls_result_needs_no_wait(rank):
    good = dist.all_reduce(torch.ones(1), async_op=True)
    bad = dist.all_reduce(torch.ones(rank + 1), async_op=True)
    assert [work.get_future_result().wait() for work in (good, bad)] == [0, 2]
    good.block_current_stream()
    with pytest.raises(dist.DistBackendError, match=r"f32\[1\]"):
        bad.wait()


class Hooked(torch.Tensor):
    """Runs `hook` when a call copies it, which is where a signal's handler may run too."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.copy_:
            cls.hook()
        return super().__torch_function__(function, types, arguments, keywords or {})


def test_a_signals_handler_may_wait_for_a_collective_while_another_is_being_submitted(size):
    Hooked.hook, tensor = dist.barrier, torch.ones(2, 2).t().as_subclass(Hooked)
    dist.all_reduce(tensor, async_op=True).wait()
    assert tensor.unique().item() == size


def test_an_exception_in_the_copying_of_a_result_keeps_no_frame_alive():
    def call():
        local = torch.ones(1)
        with pytest.raises(RuntimeError, match="single memory location"):
            dist.all_reduce(torch.ones(1).expand(4))
        return weakref.ref(local)

    local = call()
    gc.collect()
    assert local() is None
