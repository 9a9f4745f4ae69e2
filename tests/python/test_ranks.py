"""Runs the tests in ranks/ as all ranks of a job, in step."""

import pytest
from launching import HERE, run_tests

FILES = sorted((HERE / "ranks").glob("test_*.py"))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_all_pass_on_each_rank(ranks, capsys):
    # The ranks' output is hidden when they pass, so their skips are reported from here.
    skips = run_tests(ranks, *FILES)
    if "it needs a GPU" in skips:
        with capsys.disabled():
            print(f"\nskipped on {ranks} ranks: the tests that need a GPU")
    # The tests that need several ranks run in the other two cases of this test.
    skips -= {"it needs a GPU", "it needs several ranks" if ranks == 1 else None}
    if skips:
        pytest.skip(f"the ranks skipped some tests: {'; '.join(sorted(skips))}")


def test_the_training_scripts_pass_on_the_oldest_pytorch(oldest):
    python, variables = oldest
    files = [
        HERE / "ranks" / f"test_{name}.py"
        for name in ("scripts", "batch_norm", "local_sgd", "sharded", "tracing")
    ]
    assert run_tests(2, *files, python=python, **variables) <= {"it needs a GPU"}
