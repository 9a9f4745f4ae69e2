"""Ranks in containers: those of one pod share a network namespace, and pods share none."""

import pytest
from programs import TRAIN, assert_healthy

CONTAINER = "unshare --pid --fork --mount-proc --ipc --uts"


def test_containers_that_share_a_network_share_memory(cluster):
    output = cluster.run(f"ringfuse run -n 2 -- {CONTAINER} ringfuse doctor")
    assert_healthy(output, 2, 1)
    assert output.count("shm to 1") == 2, output


def test_an_elastic_job_in_containers_survives_a_kill(cluster):
    # The first process of a PID namespace cannot kill itself, so a shell takes that place.
    program = f"{CONTAINER} sh -c '{TRAIN.with_name('elastic')} && true'"
    output = cluster.run(f"ringfuse run -n 2 --min-ranks 1 -- {program}")
    assert "1 ranks go on" in output and "test accuracy" in output, output


@pytest.mark.parametrize("own_name", ["node-b", "localhost"])
def test_kubeflows_pods_need_only_a_secret(cluster, own_name):
    def pod(rank, host, master):
        variables = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": master}
        return cluster.start(
            f"{CONTAINER} ringfuse doctor",
            host,
            RINGFUSE_SECRET="a secret of the tests",
            **variables,
        )

    pods = [pod(0, "node-b", own_name), pod(1, "node-a", "node-b"), pod(2, "node-c", "node-b")]
    assert_healthy("".join(each.finish() for each in pods), 3, 3)


def test_a_pod_without_a_secret_is_told_to_set_one(cluster):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "node-b"}
    output = cluster.run([TRAIN], status=1, RINGFUSE_START_TIMEOUT="100ms", **variables)
    assert "need the same RINGFUSE_SECRET" in output
