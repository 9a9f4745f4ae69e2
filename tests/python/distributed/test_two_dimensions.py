"""Tensor parallelism within the stages of a pipeline. It needs 4 ranks."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close


def test_tensor_parallelism_with_pipelining():
    torch.manual_seed(0)
    layers = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2))
    )
    inputs, targets = torch.randn(2, 8, 8)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "shards"))
    index, plan = mesh["stages"].get_local_rank(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    own = parallelize_module(copy.deepcopy(layers[index]), mesh["shards"], plan)
    stage = PipelineStage(own, index, 2, torch.device("cpu"), group=mesh["stages"].get_group())
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    schedule.step(target=targets) if index else schedule.step(inputs)
    nn.functional.mse_loss(layers(inputs), targets).backward()
    assert_close(
        [it.grad.full_tensor() for it in own.parameters()],
        [it.grad for it in layers[index].parameters()],
    )
