"""How ranks leave a job, after an error too. The nested functions are the ranks' programs."""

import os
import re
import signal
import time

import pytest
import torch
from launching import finish, free_port, program, run, start

import ringfuse.torch as hvd


@pytest.fixture
def start_pair():
    """Starts two ranks with no launcher, which would end the second when the first has failed."""
    processes = []

    def start_pair(body, **variables):
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        processes.extend(start(program(body), RANK=rank, **place, **variables) for rank in "01")
        return processes

    yield start_pair
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("front", ["backend", "horovod"])
@pytest.mark.parametrize("other", ["sleeps", "calls"])
def test_an_exception_in_try_finally_ends_rank_0_and_is_told_to_the_other(start_pair, front, other):
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse" if os.environ["FRONT"] == "backend" else "gloo")
        call, leave = dist.all_reduce, dist.destroy_process_group
        if os.environ["FRONT"] == "horovod":
            hvd.init()
            call, leave = hvd.allreduce, hvd.shutdown
        try:
            if dist.get_rank() == 0:
                raise KeyError("oops")
            call(torch.ones(1)) if os.environ["OTHER"] == "calls" else time.sleep(1000)
        finally:
            leave()

    first, second = start_pair(ranks, FRONT=front, OTHER=other)
    assert "KeyError: 'oops'" in finish(first, 1)
    if other == "calls":
        assert re.search(r"Error: .*rank 0 \(.*KeyError: 'oops'", finish(second, 1))


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ("dist.recv(tensor, 1, group)", 1),
        ("dist.group.WORLD.set_timeout(short); dist.recv(tensor, 1)", 1),
        ("with pytest.raises(RuntimeError): dist.all_reduce(tensor, group=group)", 0),
        ("with pytest.raises(RuntimeError): dist.barrier(async_op=True).wait(short)", 0),
    ],
)
def test_a_rank_that_leaves_after_a_timeout_does_not_wait_for_the_hung_one(
    start_pair, call, status
):
    def ranks():
        from datetime import timedelta

        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        names = {"dist": dist, "short": timedelta(seconds=1), "tensor": torch.ones(1)}
        (group := dist.new_group()).set_timeout(names["short"])
        try:
            if dist.get_rank() == 1:
                time.sleep(1000)
            exec(os.environ["CALL"], {**globals(), **names, "group": group})
        finally:
            dist.destroy_process_group()

    output = finish(start_pair(ranks, CALL=call)[0], status)
    assert status == 0 or "has timed out after 1 s: rank 0 has waited" in output


def test_ranks_may_leave_while_they_handle_an_exception_and_start_again():
    def ranks():
        import torch.distributed as dist

        for attempt in range(3):
            place = {"rank": int(os.environ["RANK"]), "world_size": 2}
            if attempt == 0:
                store = next(dist.rendezvous("env://"))[0]
            dist.init_process_group("ringfuse", store=store, **place)
            try:
                dist.all_reduce(tensor := torch.ones(1 << 20))
                raise StopIteration
            except StopIteration:
                dist.destroy_process_group()
            assert tensor.unique().item() == 2

    run(2, ranks)


@pytest.mark.parametrize("end", ["dist.destroy_process_group()", "pass"])
def test_a_mismatch_that_nobody_waits_for_fails_the_program(end):
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        dist.all_reduce(torch.ones(dist.get_rank() + 1), async_op=True)
        exec(os.environ["END"])

    assert re.search(r"nobody has waited for.*f32\[1\].*f32\[2\]", run(2, ranks, status=1, END=end))


def test_a_callback_that_is_running_at_exit_returns_before_python_ends():
    def ranks():
        import threading

        import torch.distributed as dist

        def slow(done):
            has_begun.set()
            while threading.main_thread().is_alive() or time.thread_time() < 0.3:
                done.value()[0].mean()
            print("returned", flush=True)

        class Last:
            def __del__(self, threads=threading.enumerate, write=os.write):
                write(1, b"%d thread\n" % len(threads()))

        globals()["last"] = Last()
        dist.init_process_group("ringfuse")
        has_begun, rank = threading.Event(), dist.get_rank()
        dist.irecv(torch.ones(3), rank).get_future().then(slow)
        dist.isend(torch.ones(3), rank).wait()
        has_begun.wait()

    output = run(2, ranks)
    assert (output.count("returned"), output.count("1 thread")) == (2, 2), output


def test_deferred_calls_and_futures_still_end_after_the_script_has():
    def ranks():
        import atexit

        import torch.distributed as dist

        atexit.register(lambda: print("sum", future.wait()[0].item(), flush=True))
        dist.init_process_group("ringfuse")
        dist.barrier()
        time.sleep(0.3 * dist.get_rank())
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        values = torch.full((1,), 7.0 if dist.get_rank() == 0 else 0.0)
        works = [dist.broadcast(values, 0, async_op=True) for _ in range(3)]
        assert dist.get_rank() == 0 or (works[-1].wait() and values.item() == 7)

    assert run(2, ranks).count("sum 2.0") == 2


def test_a_child_of_multiprocessing_keeps_its_job_for_its_threads_and_fails_for_a_lost_error():
    def parent():
        import multiprocessing
        import threading

        import torch.distributed as dist

        def late():
            time.sleep(0.2)
            dist.barrier()
            dist.all_reduce(torch.ones(dist.get_rank() + 1), async_op=True)

        def child(rank):
            dist.init_process_group("ringfuse", rank=rank, world_size=2)
            threading.Thread(target=late).start()

        children = [
            multiprocessing.get_context("fork").Process(target=child, args=[it]) for it in (0, 1)
        ]
        for action in ("start", "join"):
            for each in children:
                getattr(each, action)()
        assert [each.exitcode for each in children] == [1, 1]

    output = finish(start(program(parent), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())))
    assert output.count("nobody has waited for has failed: unnamed allreduce: rank 0 sent") == 2


def test_a_program_that_has_handled_a_lost_rank_leaves_cleanly_with_calls_open(start_pair):
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        if dist.get_rank() == 1:
            dist.recv(torch.ones(1), 0)
            os._exit(0)
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
        dist.irecv(torch.ones(1), 1)
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.send(torch.ones(1), 1)
            works[0].wait()
        dist.destroy_process_group()

    finish(start_pair(ranks)[0])


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_groups_timeout_holds_when_a_rank_freezes_between_or_during_calls(start_pair, frozen):
    def ranks():
        import threading
        from datetime import timedelta

        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=2))
        if dist.get_rank() == int(os.environ["FROZEN"]):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        tensor = torch.zeros(1 << 22)
        while True:
            dist.all_reduce(tensor)

    processes = start_pair(ranks, FROZEN=str(frozen), RINGFUSE_PEER_TIMEOUT="1h")
    output = finish(processes[1 - frozen], 1)
    assert re.search(rf"(?is)timed out after 2 s.*no answer has come from rank {frozen}", output)


@pytest.mark.parametrize(
    "end", ["hvd.shutdown(); hvd.init()", "pass", "while not hvd.poll(handle): pass"]
)
def test_a_failed_handle_that_nobody_synchronizes_fails_the_program(end):
    def ranks():
        hvd.init()
        handle = hvd.allreduce_async_(torch.ones(hvd.rank() + 1))
        exec(os.environ["END"], {"hvd": hvd, "handle": handle})

    assert re.search(r"nobody has waited for.*f32\[1\].*f32\[2\]", run(2, ranks, status=1, END=end))


def test_handles_that_have_succeeded_or_share_a_handled_error_need_no_synchronize():
    def ranks():
        hvd.init()
        hvd.allreduce_async_(torch.ones(1))
        if hvd.rank() == 0:
            handles = [hvd.allreduce_async_(torch.ones(1)) for _ in range(3)]
            with pytest.raises(hvd.HorovodInternalError, match="has exited"):
                hvd.synchronize(handles[0])

    run(2, ranks)


@pytest.mark.parametrize(
    ("send", "end", "buffer"),
    [
        ("send", "dist.destroy_process_group()", "1GiB"),
        ("send", "pass", "1GiB"),
        ("send", "dist.get_rank() or os._exit(0)", "1GiB"),
        ("isend", "dist.destroy_process_group()", "0"),
        ("isend", "pass", "0"),
    ],
)
def test_a_tensor_that_is_never_received_fails_its_sender(start_pair, tmp_path, send, end, buffer):
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        # Rank 0 leaves only once the send has returned, and in a way that rank 1 does not notice.
        if dist.get_rank() == 1:
            getattr(dist, os.environ["SEND"])(torch.ones(1), 0)
            open(os.environ["SENT"], "w").close()
        while not os.path.exists(os.environ["SENT"]):
            time.sleep(0.01)
        exec(os.environ["END"])

    variables = {"SEND": send, "END": end, "SENT": str(tmp_path / "sent")}
    receiver, sender = start_pair(ranks, RINGFUSE_SEND_BUFFER=buffer, **variables)
    assert re.search(r"(lost|waited for).*rank 0 \(.*has (exited|crashed)", finish(sender, 1))
    finish(receiver)


def test_an_error_about_one_rank_does_not_excuse_a_lost_send():
    def ranks():
        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="has exited"):
                dist.recv(torch.ones(1), 1)
            # This is how PyTorch's flight recorder follows a call.
            dist.isend(torch.ones(1), 2).get_future_result().wait()

    output = run(3, ranks, status=1, RINGFUSE_SEND_BUFFER="0")
    assert re.search(r"waited for.*rank 2 \(.*has exited", output), output
