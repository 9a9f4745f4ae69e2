"""Elastic jobs of `ringfuse run` on several hosts. The command runs on node-a."""

import sys

import pytest
from cluster import wait_until

# An elastic loop without PyTorch, whose import would take most of the tests' time.
LOOP = """
import os, socket, sys, time
from ringfuse._errors import HorovodInternalError
from ringfuse._native import CallOptions, Job, Settings

job = Job()
comm = job.start_elastic(Settings())
while True:
    print(f"{comm.size} ranks on {len(set(comm.hosts))} hosts, with {socket.gethostname()}")
    try:
        while not job.has_newcomers():
            comm.barrier(CallOptions(will_wait=True)).wait()
            time.sleep(0.02)
    except HorovodInternalError:
        pass
    comm = job.regroup()
"""
RANK = "loop.py"


class ElasticJob:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        (folder / "loop.py").write_text(LOOP)

    def start(self, options):
        # No test can pass by waiting for a silent rank.
        variables = {"RINGFUSE_PEER_TIMEOUT": "1h", "RINGFUSE_START_TIMEOUT": "1h"}
        line = f"exec ringfuse run --grace 1s {options} {sys.executable} loop.py"
        self.job = self.cluster.start(line, cwd=self.folder, **variables)
        return self.job

    def list_hosts(self, text):
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / "hosts")

    def stop(self):
        if self.job.process.poll() is None:
            self.cluster.kill("node-a", "ringfuse run")
        wait_until(lambda: not self.cluster.processes("loop.py"), "all ranks have ended")


@pytest.fixture
def elastic(ssh, tmp_path):
    job = ElasticJob(ssh, tmp_path)
    yield job
    job.stop()


def test_one_of_two_ranks_goes_on_at_once_when_the_other_is_killed_alone_on_its_host(elastic):
    job = elastic.start("-H node-b,node-c --min-np 1 --max-restarts 1")
    job.expect("2 ranks on 2 hosts"), job.expect("2 ranks on 2 hosts")
    elastic.cluster.kill("node-b", RANK)
    job.expect("rank 0 (node-b, pid ")
    # The new rank is only a newcomer until the other rank has entered the same generation.
    job.expect("2 ranks on 2 hosts"), job.expect("2 ranks on 2 hosts")
    elastic.cluster.kill("node-c", RANK)
    job.expect("[0] 1 ranks on 1 hosts, with node-b")
    elastic.cluster.kill("node-b", RANK)
    assert "it is not replaced" in job.finish(137)


def test_the_job_follows_the_discovery_script_until_no_first_host_is_left(elastic):
    elastic.list_hosts("node-b\n")
    job = elastic.start("-np 2 --min-np 1 --max-np 3 --host-discovery-script 'cat hosts'")
    wait_until(lambda: elastic.cluster.processes("run --agent"), "node-b is connected")
    elastic.list_hosts("node-b:2\n")
    job.expect("2 ranks on 1 hosts")
    elastic.list_hosts("node-b:2\nnode-c:2\n")
    job.expect("3 ranks on 2 hosts")
    elastic.list_hosts("node-b:two\n")
    job.expect("The list of hosts stays as it is")
    elastic.list_hosts("node-c:2\n")
    job.expect("2 ranks on 1 hosts, with node-c")
    elastic.list_hosts("node-a\n")
    job.expect("1 ranks on 1 hosts, with node-a")
    wait_until(lambda: not elastic.cluster.processes("--agent"), "the other hosts are released")
    assert "failed" not in job.output.replace("has failed: ", "") and "4 ranks" not in job.output


def test_a_host_that_fails_is_used_again_after_a_cool_down_that_doubles(elastic):
    job = elastic.start("-H node-a:2,node-b --min-np 1 --blacklist-cooldown-range 1 2")
    for victim, time in (RANK, "1s"), ("root@notty", "2s"), (RANK, "2s"):
        job.expect("3 ranks on 2 hosts, with node-b")
        elastic.cluster.kill("node-b", victim)
        job.expect(f"; it starts again in {time}")


def test_an_unreachable_host_is_left_out_and_resets_are_limited(elastic):
    job = elastic.start("-np 2 -H stranger,node-a,node-b --min-np 1 --reset-limit 0")
    job.expect("It is not tried again")
    job.expect("2 ranks on 2 hosts")
    elastic.cluster.kill("node-b", RANK)
    assert "regrouped more than 0 times" in job.finish(1)


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        ("false", 'the discovery script "false" has failed: exit status: 1'),
        ("echo node-a", "needs 2 slots to start, and has found 1 within --elastic-timeout"),
    ],
)
def test_a_job_that_finds_too_few_hosts_says_so(elastic, script, phrase):
    job = elastic.start(f"-np 2 --elastic-timeout 2 --host-discovery-script '{script}'")
    assert phrase in job.finish(1)
