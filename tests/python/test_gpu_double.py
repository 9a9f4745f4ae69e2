"""The Python package's GPU path, on the test double of CUDA and NCCL."""

import os
import sys
import time

import pytest
import torch
from launching import HERE, finish, run, start

import ringfuse.torch as hvd


def variables_of_double():
    double = os.environ.get("TEST_GPU_DOUBLE") or pytest.skip("it needs TEST_GPU_DOUBLE")
    path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    # PyTorch loads the real NCCL, which the loader would otherwise find by its name.
    nccl = f"{double}/libnccl.so.2"
    return {"LD_LIBRARY_PATH": double, "RINGFUSE_NCCL_LIBRARY": nccl, "PYTHONPATH": path}


def run_on_double(ranks, **variables):
    return run(2, ranks, **variables_of_double(), **variables)


def test_pytorchs_fronts_train_on_tensors_that_pass_for_cuda_tensors():
    cases = [
        "dependent_calls",
        "ddp",
        "fsdp",
        "optimizer",
        "sharded_optimizer",
        "uneven_epoch",
        "gradients_that_begin_to_differ_are_reduced_or_reported",
        "sharded_gradients_that_begin_to_differ_are_reported",
    ]
    script = [sys.executable, HERE / "cases_on_double.py", *cases]
    assert run_on_double(script).count("all cases have passed") == 2


def test_pytorchs_fronts_are_captured_in_a_graph():
    script = [sys.executable, HERE / "graph_on_double.py"]
    assert run_on_double(script).count("all replays are right") == 2


def test_results_lie_in_the_callers_memory_and_the_job_closes_before_cuda_does():
    def ranks():
        from on_double import Gpu

        hvd.init()
        gpu, own = Gpu(), hvd.rank() + 1
        input, output = gpu.store([own] * own), gpu.store([0, 0])
        [gathered] = gpu.submit("allgather", input).wait()
        assert (gathered.memory.load(), gathered.counts) == ([1, 2, 2], [1, 2])
        input = gpu.store([own, own])
        assert gpu.submit("allreduce", input).wait() is None
        gpu.submit("allreduce", input, [output]).wait()
        assert (input.load(), output.load()) == ([3, 3], [6, 6])

    run_on_double(ranks)


def test_a_repeated_call_is_launched_ahead_and_orders_each_stream_that_waits():
    def ranks():
        from on_double import Gpu

        hvd.init()
        gpu = Gpu()
        memory, streams = gpu.store([1]), [gpu.new_stream() for _ in range(2)]
        for _ in range(3):
            gpu.submit("allreduce", memory, is_blocking=False).wait()
        hvd.barrier()
        if hvd.rank() == 1:
            hvd.allreduce(torch.ones(1), name="rank 0 has waited")
        handle = gpu.submit("allreduce", memory, is_blocking=False)
        for gpu.current in streams:
            handle.wait()
        if hvd.rank() == 0:
            assert gpu.handed_over == [streams[0]]
            hvd.allreduce_async(torch.ones(1), name="rank 0 has waited")
        assert [memory.load(stream) for stream in reversed(streams)] == [[16], [16]]

    run_on_double(ranks)


def test_an_exception_of_one_ranks_allocator_is_raised_on_all():
    def ranks():
        from on_double import Gpu

        def allocate(length):
            raise MemoryError("CUDA out of memory")

        hvd.init()
        gpu = Gpu()
        if hvd.rank() == 1:
            gpu.allocate = allocate
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 1.*8 bytes.*CUDA out of memory"):
            gpu.submit("allgather", gpu.store([1])).wait()

    run_on_double(ranks)


def test_a_rank_that_exits_during_and_before_its_allocations_still_gives_its_rows():
    def ranks():
        import threading

        from on_double import Gpu

        def allocate_slowly(length):
            has_begun.set()
            while threading.main_thread().is_alive():
                time.sleep(0.01)
            time.sleep(0.1)
            return Gpu.allocate(gpu, length)

        hvd.init()
        gpu, has_begun = Gpu(), threading.Event()
        if hvd.rank() == 1:
            gpu.allocate = allocate_slowly
            for _ in range(2):
                gpu.submit("allgather", gpu.store([2]), is_blocking=False)
            has_begun.wait()
        else:
            for _ in range(2):
                assert gpu.submit("allgather", gpu.store([1])).wait()[0].memory.load() == [1, 2]

    run_on_double(ranks)


def test_a_wait_leaves_the_kernel_running_and_saving_waits_for_it_or_raises_its_failure():
    def ranks():
        import io
        import threading

        from on_double import Gpu

        hvd.init()
        gpu = Gpu()

        def launch_spinning_sum():
            memory, ended = gpu.store([1]), gpu.get("nccl kernels ended")
            gpu.set("spin", 1)
            gpu.submit("allreduce", memory, is_blocking=False).wait()
            assert gpu.get("nccl kernels ended") == ended
            hvd.allreduce(torch.ones(1), name="both have launched")
            return memory

        memory = launch_spinning_sum()
        threading.Timer(0.1, gpu.set, ("spin", 0)).start()
        torch.save(torch.ones(1), io.BytesIO())
        assert (gpu.get("nccl kernels ended"), memory.load()) == (1, [2])

        launch_spinning_sum()
        gpu.set("fault", hvd.rank())
        gpu.set("spin", 0)
        state = hvd.elastic.ObjectState(step=1)
        state.step = 2
        with pytest.raises(hvd.HorovodInternalError, match="on the GPU of rank 1"):
            state.commit()
        state.restore()
        assert state.step == 1
        for _ in range(2):
            with pytest.raises(hvd.HorovodInternalError, match="on the GPU of rank 1"):
                torch.save(torch.ones(1), io.BytesIO())
            hvd.shutdown()

    run_on_double(ranks)


@pytest.mark.parametrize("library", ["torch", "numpy", "pickle", "safetensors"])
def test_an_operation_that_fails_after_its_wait_leaves_the_old_file(library, tmp_path):
    if library == "safetensors":
        pytest.importorskip("safetensors")

    def ranks():
        import pathlib
        import pickle

        import numpy as np
        from on_double import Gpu
        from torch import save as save_with_torch

        def save(tensor):
            if os.environ["LIBRARY"] == "torch":
                save_with_torch(tensor, path)
            elif os.environ["LIBRARY"] == "numpy":
                np.save(path, tensor)
            elif os.environ["LIBRARY"] == "pickle":
                path.write_bytes(pickle.dumps(tensor.numpy()))
            else:
                from safetensors.torch import save_file

                save_file({"weight": tensor}, path)

        hvd.init()
        gpu, path = Gpu(), pathlib.Path(os.environ["FOLDER"], f"{hvd.rank()}.npy")
        memory = gpu.store([1])
        gpu.submit("allreduce", memory, is_blocking=False).wait()
        save(torch.tensor(memory.load()))
        old = path.read_bytes()

        gpu.set("spin", 1)
        gpu.submit("allreduce", memory, is_blocking=False).wait()
        # The kernel spins until after this, so a conversion that waited for it would hang.
        assert torch.ones(1).numpy().tolist() == [1]
        hvd.allreduce(torch.ones(1), name="both have launched")
        gpu.set("fault", hvd.rank())
        gpu.set("spin", 0)
        undefined = torch.tensor(memory.load())
        with pytest.raises(hvd.HorovodInternalError, match="on the GPU of rank 1"):
            save(undefined)
        assert path.read_bytes() == old

    run_on_double(ranks, LIBRARY=library, FOLDER=str(tmp_path))


def test_the_bundles_comparison_with_torch_distributed_runs_on_the_host(tmp_path):
    (tmp_path / "lengths").write_text("3\n1000\n")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    script = [HERE.parent / "gpu/compare_with_torch.py", tmp_path / "lengths", "cpu"]
    assert finish(start([*torchrun, "--nproc-per-node=2", *script])).count(" ms\n") == 3
