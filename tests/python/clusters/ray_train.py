"""Ray Train on two hosts. pytest collects this file only under scripts/test-ray."""

import os
import re
import subprocess
import sys

from programs import PYTORCH_DIGITS, ROOT, assert_trained

DRIVER = """
import contextlib, runpy, socket, sys
import ray, torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

def train(config):
    import torch.distributed as dist

    rank, hosts = dist.get_rank(), [None, None]
    dist.all_gather_object(hosts, socket.gethostname())
    assert (dist.get_backend(), sorted(hosts)) == ("ringfuse", ["node-a", "node-b"])
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    model(torch.tensor([float(rank)])).backward()
    assert model.module.weight.grad.item() == 0.5

    with open(f"{config['folder']}/output.{rank}", "w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(config["example"], run_name="__main__")

ray.init(address="node-a:6379")
TorchTrainer(
    train,
    train_loop_config={"example": sys.argv[1], "folder": sys.argv[2]},
    torch_config=TorchConfig(backend="ringfuse"),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=sys.argv[2]),
).fit()
"""


def test_ddp_the_training_example_and_the_manuals_recipe_run_under_ray_train(cluster, tmp_path):
    packages = os.environ["TEST_RAY"]
    if not os.path.exists(packages):
        pip = [sys.executable, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--target", packages, "ray[train]"], check=True)
    path = f"{cluster.environment['PYTHONPATH']}:{packages}"
    variables = {"PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": 0}
    resources = "--num-cpus 1 --object-store-memory 200000000"
    start = f"{sys.executable} -m ray.scripts.scripts start {resources}"
    # The token goes into the cluster's own home folder, which all its hosts share.
    cluster.run(f"{sys.executable} -m ray.scripts.scripts get-auth-token --generate", **variables)
    head = "--head --include-dashboard false --temp-dir /run/ray --node-ip-address 10.77.0.1"
    worker = "--address 10.77.0.1:6379 --node-ip-address 10.77.0.2"
    for host, options in ("node-a", head), ("node-b", worker):
        node = cluster.start(f"{start} {options} --block", host, PYTHONUNBUFFERED=1, **variables)
        node.expect("Ray runtime started")
    cluster.run([sys.executable, "-c", DRIVER, PYTORCH_DIGITS, tmp_path], **variables)
    assert_trained((tmp_path / "output.0").read_text(), 2)
    [recipe] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/clusters.md").read_text())
    cluster.run([sys.executable, "-c", recipe], RAY_ADDRESS="node-a:6379", **variables)
