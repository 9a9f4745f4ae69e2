"""The libraries that build on torch.distributed. Each must equal one process, or itself on Gloo."""

import copy
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam
from torch.testing import assert_close


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batch(step, rank):
    return torch.arange(32.0).view(4, 8).add(3 * step + rank).sin()


def all_batches(step):
    return torch.cat([batch(step, rank) for rank in range(dist.get_world_size())])


def train(model, optimizer, inputs, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        model(inputs(step)).square().mean().backward()
        optimizer.step()
    return model


def one_process(make=lambda it: SGD(it, 0.1)):
    model = network()
    return train(model, make(model.parameters()), all_batches).state_dict()


def own_batch(step):
    return batch(step, dist.get_rank())


def whole(model):
    return {name: each.full_tensor() for name, each in model.state_dict().items()}


@pytest.fixture
def folder(rank):
    name = [tempfile.mkdtemp() if rank == 0 else None]
    dist.broadcast_object_list(name)
    yield name[0]
    dist.barrier()
    if rank == 0:
        shutil.rmtree(name[0])


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}])
def test_ddp(options):
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-4, **options)
    train(model, SGD(model.parameters(), 0.1), own_batch)
    assert_close(model.module.state_dict(), one_process())


def test_ddp_with_no_sync_a_sparse_gradient_and_unused_parameters(rank, size):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.table = network(), nn.Embedding(5, 8, sparse=True)
            self.rare, self.unused = nn.Linear(8, 8), nn.Linear(1, 1)

        def forward(self, step, rank):
            values = self.body(batch(step, rank) + self.table(torch.tensor(rank + step)))
            return (self.rare(values) if rank == 0 else values).square().mean()

    model, reference = DistributedDataParallel(Model(), find_unused_parameters=True), Model()
    with model.no_sync():
        model(0, rank).backward()
    model(1, rank).backward()
    (sum(reference(step, each) for step in (0, 1) for each in range(size)) / size).backward()
    grads = [
        [it.grad if it.grad is None else it.grad.to_dense() for it in net.parameters()]
        for net in (model, reference)
    ]
    assert_close(*grads)


def test_ddp_with_its_join(rank, gloo):
    def trained(group):
        model = DistributedDataParallel(network(), process_group=group)
        with Join([model]):
            train(model, SGD(model.parameters(), 0.1), own_batch, steps=2 + 3 * rank)
        return model.state_dict()

    assert_close(trained(None), trained(gloo))


@pytest.mark.parametrize("hook", ["fp16", "PowerSGD"])
def test_ddp_with_a_communication_hook(gloo, hook):
    def trained(group):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
        model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=2e-4)
        state, function = group, default_hooks.fp16_compress_hook
        if hook == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(
                group, start_powerSGD_iter=2, min_compression_rate=1
            )
            function = powerSGD_hook.powerSGD_hook

        # Gloo's callbacks race with the next bucket, so there each bucket is waited for.
        def in_order(state, bucket):
            (future := function(state, bucket)).wait()
            return future

        model.register_comm_hook(state, function if group is None else in_order)
        return train(model, SGD(model.parameters(), 0.1), own_batch, steps=12).state_dict()

    assert_close(trained(None), trained(gloo))


def test_zero_redundancy_optimizer():
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), Adam, lr=0.01)
    train(model, optimizer, own_batch)
    optimizer.consolidate_state_dict()
    assert_close(model.module.state_dict(), one_process(lambda it: Adam(it, 0.01)))
    assert dist.get_rank() != 0 or len(optimizer.state_dict()["state"]) == 4


@pytest.mark.parametrize("divisor", [None, 4])
def test_fsdp2(mesh, size, divisor):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
        if divisor:
            module.set_gradient_divide_factor(divisor * size)
    train(model, SGD(model.parameters(), 0.1 * (divisor or 1)), own_batch)
    assert_close(whole(model), one_process())


def test_tensor_parallelism(mesh):
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(model, SGD(model.parameters(), 0.1), all_batches)
    assert_close(whole(model), one_process())


def test_the_output_of_a_tensor_parallel_layer_is_a_tensor_like_any_other(mesh, size):
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    parts, expected = [torch.zeros(4, 8) for _ in range(size)], network()(batch(0, 0)).detach()
    with torch.no_grad():
        dist.all_gather(parts, model(batch(0, 0)))
    assert_close(parts, [expected] * size)


def test_dtensors_change_their_placement(mesh):
    values = torch.arange(35.0).view(5, 7)
    tensor = distribute_tensor(values, mesh, [Shard(0)])
    assert_close(tensor.redistribute(placements=[Shard(1)]).full_tensor(), values)
    product = tensor.T @ tensor
    for placement in (Shard(0), Replicate()):
        assert_close(product.redistribute(placements=[placement]).full_tensor(), values.T @ values)


def test_pipelining(rank, size):
    def loss(outputs, targets):
        return (outputs - targets).square().mean()

    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(size)))
    own, inputs, targets = copy.deepcopy(layers[rank]), all_batches(0), all_batches(1)
    schedule = Schedule1F1B(PipelineStage(own, rank, size, torch.device("cpu")), 4, loss)
    schedule.step(*[inputs][: rank == 0], **({"target": targets} if rank == size - 1 else {}))
    loss(layers(inputs), targets).backward()
    assert_close(
        [it.grad for it in own.parameters()], [it.grad for it in layers[rank].parameters()]
    )


@pytest.mark.parametrize("is_async", [False, True])
def test_distributed_checkpoints(rank, mesh, folder, is_async):
    saved, loaded, sent = (fully_shard(network(), mesh=mesh) for _ in range(3))
    train(saved, SGD(saved.parameters(), 0.1), own_batch)
    if is_async:
        dcp.async_save(get_model_state_dict(saved), checkpoint_id=folder).result()
    else:
        dcp.save(get_model_state_dict(saved), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(loaded), checkpoint_id=folder)
    set_model_state_dict(loaded, state)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(sent, one_process() if rank == 0 else {}, options=options)
    assert_close([whole(loaded), whole(sent)], [one_process()] * 2)


def test_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    model, optimizer = accelerator.prepare(model, SGD(model.parameters(), 0.1))
    train(model, optimizer, own_batch)
    assert_close(accelerator.unwrap_model(model).state_dict(), one_process())
    assert_close(accelerator.gather(own_batch(0)), all_batches(0))
    assert dist.get_backend(model.process_group) == "ringfuse"


def test_the_hugging_face_trainer(size, folder):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = network()

        def forward(self, inputs):
            return {"loss": self.body(inputs).square().mean()}

    # Each epoch is one step on all the samples, so their order does not matter.
    options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        num_train_epochs=3,
        max_grad_norm=0,
        report_to=[],
        **options,
    )
    trainer = Trainer(Model(), arguments, train_dataset=[{"inputs": it} for it in all_batches(0)])
    trainer.train()
    reference = network()
    train(reference, SGD(reference.parameters(), 0.1), lambda _: all_batches(0))
    assert arguments.world_size == size
    assert_close(trainer.model.body.state_dict(), reference.state_dict())
