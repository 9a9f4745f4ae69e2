"""A front only translates conventions, so a call passes few files before the extension."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringfuse.torch as hvd

ENTRIES = ("Communicator.allreduce", "plain_allreduce")


def files_before_the_extension(call):
    files, package = set(), str(Path(hvd.__file__).parents[1])

    def watch(frame, event, function):
        if event == "c_call" and function.__qualname__ in ENTRIES:
            sys.setprofile(None)
        elif event == "call" and frame.f_code.co_filename.startswith(package):
            files.add(Path(frame.f_code.co_filename).name)

    sys.setprofile(watch)
    try:
        call(torch.ones(4))
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.parametrize(
    "call",
    [
        dist.all_reduce,
        lambda it: dist.all_reduce(it, async_op=True).wait(),
        lambda it: dist.all_reduce(it[::2]),
    ],
)
def test_an_allreduce_of_the_backend(call):
    assert files_before_the_extension(call) == {"_guard.py", "methods.py", "_tensors.py"}


def test_an_allreduce_of_horovods_interface():
    hvd.init()
    calls = [
        hvd.allreduce,
        hvd.allreduce_,
        lambda it: hvd.synchronize(hvd.allreduce_async(it, name="way")),
    ]
    for call in calls:
        assert files_before_the_extension(call) == {"_guard.py", "allreduce.py", "reduction.py"}
    grouped = files_before_the_extension(lambda it: hvd.grouped_allreduce([it, it]))
    assert grouped == {"_guard.py", "allreduce.py", "reduction.py", "_tensors.py"}
    hvd.shutdown()
