"""Runs the tests in ranks/ as all ranks of a job, in step."""

import re
import sys

import pytest
from launching import HERE, run

import ringfuse.torch as hvd

FILES = sorted((HERE / "ranks").glob("test_*.py"))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_all_pass_on_each_rank(ranks):
    options = ["-xq", "-p", "no:cacheprovider", "--confcutdir", HERE / "ranks"]
    output = run(ranks, [sys.executable, "-m", "pytest", *options, *FILES])
    assert len(re.findall(r"\d+ passed", output)) == ranks, output


def test_every_name_is_used_by_a_test():
    text = "".join(path.read_text() for path in [*FILES, *HERE.glob("test_*.py")])
    names = [*hvd.__all__, *(f"elastic.{name}" for name in hvd.elastic.__all__)]
    assert [name for name in names if not re.search(rf"hvd\.{name}\b", text)] == []
