"""The backend of torch.distributed. The nested functions are the ranks' programs."""

import json
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, TimeoutError

import pytest
import torch
from launching import HERE, finish, free_port, program, run, run_tests, start

import ringfuse.torch as hvd
from ringfuse._native import Job, PreparedJob, Settings
from ringfuse.torch._rendezvous import TorchStore

FOLDER = HERE / "distributed"


NAMES = "operations order futures groups mismatches dispatcher against_gloo way_of_a_call"
FILES = [FOLDER / f"test_{name}.py" for name in NAMES.split()]


def test_the_backend():
    assert hasattr(torch.distributed, "BackendBase")
    assert not run_tests(3, *FILES)


def test_the_process_group_on_the_last_pytorch_that_needs_it(without_backend):
    python, variables = without_backend
    assert not run_tests(3, *FILES, python=python, **variables)


def test_the_process_group_on_the_oldest_pytorch(oldest):
    python, variables = oldest
    assert not run_tests(2, *FILES, python=python, **variables)


def test_the_operations_under_pytorchs_own_checks():
    files = FOLDER / "test_against_gloo.py"
    assert not run_tests(2, files, TORCH_DISTRIBUTED_DEBUG="DETAIL", TEST_PROGRAMS="20")


def test_tensor_parallelism_with_pipelining():
    assert not run_tests(4, FOLDER / "test_two_dimensions.py")


def test_the_libraries_that_build_on_the_backend():
    assert not run_tests(2, FOLDER / "test_libraries.py")


def test_the_example_fine_tunes_a_pretrained_model_as_gloo_does():
    root = HERE.parent.parent
    example = [root / "examples" / "pytorch_finetune.py", root / "LICENSE-APACHE", "--steps", 3]
    outputs = [run(2, [sys.executable, *example, *more]) for more in ([], ["--backend", "gloo"])]
    ours, gloos = (re.search(r"2 ranks have .* from (\S+) to (\S+)", it).groups() for it in outputs)
    assert ours == gloos and float(ours[1]) < 0.95 * float(ours[0])


def test_the_docs_recipe_for_accelerate_launch(tmp_path):
    text = (HERE.parent.parent / "docs" / "torch-distributed.md").read_text()
    script, command = re.search(
        r"(?s)### accelerate launch.*?```python\n(.*?)```.*?```sh\n(.*?)\n```", text
    ).groups()
    (tmp_path / "train.py").write_text(script)
    arguments = command.replace("train.py", str(tmp_path / "train.py")).split()[2:]
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--main_process_port",
        free_port(),
    ]
    assert finish(start([*launcher, *arguments])).count("2 ranks on ringfuse") == 1


def test_a_group_may_have_another_backend_for_another_device_and_a_device_id():
    def ranks():
        import torch.distributed as dist

        store, rank = next(dist.rendezvous("env://"))[:2]
        for backend in ("cpu:ringfuse,cuda:gloo", "cpu:gloo,cuda:ringfuse", "ringfuse"):
            place = {"store": dist.PrefixStore(backend, store), "rank": rank, "world_size": 2}
            # With a device of its own, Gloo cannot make a group of some ranks.
            device_id = None if "cpu:gloo" in backend else torch.device("cpu", 0)
            dist.init_process_group(backend, **place, device_id=device_id)
            both, second = dist.split_group(split_ranks=[[0, 1]]), dist.new_group([1])
            for group in (None, both, *[second] * rank):
                dist.all_reduce(tensor := torch.ones(1), group=group)
                assert tensor == dist.get_world_size(group)
                for device in ("cpu", "cuda"):
                    name = (group or dist.group.WORLD)._get_backend(torch.device(device)).name()
                    assert f"{device}:{name}" in backend or name == backend
            assert len(sys.modules["ringfuse._native"].open_jobs()) == 1
            dist.destroy_process_group()

    run(2, ranks)


@pytest.mark.parametrize("release", ["without_backend", "oldest"])
def test_older_releases_refuse_to_share_a_group_with_another_backend(request, release):
    def alone():
        import torch.distributed as dist

        for backend in ("cpu:ringfuse,cuda:gloo", "cpu:gloo,cuda:ringfuse"):
            with pytest.raises(ValueError, match="another backend from PyTorch 2.16 on"):
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    python, variables = request.getfixturevalue(release)
    finish(start([python, *program(alone)[1:]], GLOO_SOCKET_IFNAME="lo", **variables))


def test_a_groups_own_timeout_holds_where_the_other_timeouts_are_shorter():
    def ranks():
        from datetime import timedelta

        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        time.sleep(2 * dist.get_rank())
        group = dist.new_group(timeout=timedelta(hours=2))
        time.sleep(2 * dist.get_rank())
        dist.barrier(group)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"after 0.5 s: rank 0 has waited .* for rank 1"):
                dist.new_group(timeout=timedelta(seconds=0.5))
        else:
            with pytest.raises(RuntimeError, match="process_set of ranks 0-1 has timed out"):
                dist.recv(torch.ones(1), 0, group)

    run(2, ranks)


def test_a_start_takes_nothing_from_an_earlier_attempt_in_the_same_store():
    store = TorchStore(torch.distributed.HashStore())

    def start_and_close(rank, seconds):
        job = Job()
        comm = job.start(Settings(), PreparedJob.through_store(store, rank, 2, seconds=seconds))
        place = comm.rank, comm.size
        job.leave(None)
        return place

    for rank, missing in [(0, 1), (1, 0), (0, 1)]:
        with pytest.raises(hvd.HorovodInternalError, match=rf"ranks \[{missing}\] of 2"):
            start_and_close(rank, 0.05)
    with ThreadPoolExecutor() as threads:
        second = threads.submit(start_and_close, 1, 60)
        with pytest.raises(TimeoutError):
            second.result(0.2)
        assert [start_and_close(0, 60), second.result()] == [(0, 2), (1, 2)]


def test_ctrl_c_ends_the_wait_in_a_store():
    class InterruptedStore(TorchStore):
        def get(self, key):
            os.kill(os.getpid(), signal.SIGINT)
            return super().get(key)

    # A shell has the programs that it starts in the background ignore this signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        PreparedJob.through_store(InterruptedStore(torch.distributed.HashStore()), 1, 2, seconds=60)
    signal.signal(signal.SIGINT, before)


def test_importing_the_package_changes_nothing_in_pytorch():
    script = """
import sys, torch
from torch.nn.modules import module

def state():
    tables = [vars(it) for it in (module, sys.modules[torch.optim.Optimizer.__module__])]
    entries = [entry for table in tables for entry in table.items()]
    hooks = {name: len(it) for name, it in entries if name.startswith("_global_") and it}
    classes = torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler
    operators = torch._C._dispatch_get_all_op_names()
    devices = torch.serialization._package_registry
    return hooks, [dict(vars(it)) for it in classes], len(devices), len(operators)

before = state()
import ringfuse.torch
assert state() == before and "torch._dynamo" not in sys.modules
torch._dynamo.config.compiled_autograd = True
model = torch.nn.Linear(4, 4)
torch.compile(lambda it: model(it).sum().backward(), backend="aot_eager")(torch.ones(4))
assert model.bias.grad.tolist() == [1] * 4
"""
    finish(start([sys.executable, "-c", script]))


def test_importing_torch_registers_the_backend_and_cannot_be_broken_by_it(tmp_path):
    (tmp_path / "ringfuse.py").write_text("raise SystemExit('ringfuse has been imported')")
    (tmp_path / "script.py").write_text(
        "import torch.distributed as dist\n"
        "assert 'ringfuse' in dist.Backend.backend_list\n"
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "assert dist.group.WORLD.name() == 'gloo'\n"
        "dist.barrier()\n"
        "del dist.Backend\n"
        "import _ringfuse_backend\n"
        "_ringfuse_backend.register()\n"
    )
    finish(start([sys.executable, tmp_path / "script.py"]))


def test_any_store_starts_a_group_again_and_again_beside_a_horovod_job(tmp_path):
    def ranks():
        import torch.distributed as dist

        def check(group=None):
            dist.all_reduce(tensor := torch.ones(1), group=group)
            assert tensor == 2 == hvd.allreduce(torch.ones(1), op=hvd.Sum)

        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        hvd.init()
        dist.init_process_group("ringfuse")
        check()
        dist.destroy_process_group()
        hvd.shutdown()
        del os.environ["RINGFUSE_TIMELINE"]
        for index, backend in enumerate(["ringfuse", "cpu:ringfuse", "gloo"]):
            dist.init_process_group(backend, f"file://{os.environ['STORE']}{index}", **place)
            hvd.init()
            check(dist.new_group(backend="ringfuse"))
            hvd.shutdown()
            dist.destroy_process_group()

    run(2, ranks, STORE=str(tmp_path / "store"), RINGFUSE_TIMELINE=str(tmp_path / "trace.json"))
    for name in ("trace.json", "trace.group-0.json"):
        assert "allreduce" in str(json.loads((tmp_path / name).read_text()))


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("time.sleep(1000)", r"stalled.*rank 1|rank 1.*stalled"),
        ("os.kill(os.getpid(), signal.SIGKILL)", r"rank 1 \("),
        ("raise KeyError('oops')", "KeyError: 'oops'"),
    ],
)
def test_a_missing_or_dead_rank_is_named(fault, phrase):
    def ranks():
        from datetime import timedelta

        import torch.distributed as dist

        dist.init_process_group("ringfuse")
        group = dist.new_group(timeout=timedelta(seconds=3))
        if dist.get_rank() == 1:
            exec(os.environ["FAULT"])
        try:
            dist.all_reduce(torch.ones(1), group=group)
        except dist.DistBackendError as error:
            print("caught:", repr(error), flush=True)
            os._exit(5)

    command = program(ranks)
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    first, second = (start(command, RANK=rank, FAULT=fault, **store) for rank in "01")
    try:
        assert re.search(f"caught: .*({phrase})", finish(first, 5))
    finally:
        second.kill()
        second.communicate()


LIGHTNING = """
import lightning, torch
from lightning.pytorch.strategies import DDPStrategy

inputs = torch.arange(64.0).view(8, 8).sin()

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

ours, reference = Module(), Module()
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
strategy = DDPStrategy(process_group_backend="ringfuse")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=3, **quiet)
trainer.fit(torch.compile(ours, backend="aot_eager"), torch.utils.data.DataLoader(inputs, 4))
optimizer = reference.configure_optimizers()
for _ in range(3):
    optimizer.zero_grad()
    (loss := reference.layer(inputs).square().mean()).backward()
    optimizer.step()
torch.testing.assert_close(ours.state_dict(), reference.state_dict())
torch.testing.assert_close(trainer.callback_metrics["loss"], loss.detach())
print(f"rank {trainer.global_rank} has used {torch.distributed.get_backend()}", flush=True)
trainer.strategy.barrier()
"""


def test_lightning_with_its_own_launcher_and_a_compiled_model(tmp_path):
    (tmp_path / "script.py").write_text(LIGHTNING)
    output = finish(start([sys.executable, tmp_path / "script.py"]))
    assert "rank 0 has used ringfuse" in output and "rank 1 has used ringfuse" in output
