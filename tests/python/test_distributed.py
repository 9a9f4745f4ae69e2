"""The backend of torch.distributed. The nested functions are the ranks' programs."""

import json
import os
import re
import sys

import pytest
import torch
from launching import HERE, finish, free_port, program, run, run_tests, start

import ringfuse.torch as hvd

FOLDER = HERE / "distributed"


def test_the_operations():
    assert not run_tests(3, FOLDER / "test_operations.py")


def test_the_operations_on_the_oldest_pytorch(oldest):
    python, variables = oldest
    assert not run_tests(2, FOLDER / "test_operations.py", python=python, **variables)


def test_the_libraries_that_build_on_the_backend():
    assert not run_tests(2, FOLDER / "test_libraries.py")


def test_the_example_fine_tunes_a_pretrained_model():
    root = HERE.parent.parent
    example = [root / "examples" / "pytorch_finetune.py", root / "LICENSE-APACHE", "--steps", 3]
    output = run(2, [sys.executable, *example])
    before, after = re.search(r"2 ranks have changed .* from (\S+) to (\S+)", output).groups()
    assert float(after) < 0.95 * float(before)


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
trainer.fit(ours, torch.utils.data.DataLoader(inputs, 4))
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


def test_lightning_with_its_own_launcher(tmp_path):
    (tmp_path / "script.py").write_text(LIGHTNING)
    output = finish(start([sys.executable, tmp_path / "script.py"]))
    assert "rank 0 has used ringfuse" in output and "rank 1 has used ringfuse" in output
