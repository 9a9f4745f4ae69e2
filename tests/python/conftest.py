"""Turns a skipped test into a failure if TEST_NO_SKIPS is set, as it is under scripts/test."""

import os

import pytest

# Those tests run as the ranks of a job, which test_ranks.py and test_distributed.py start.
collect_ignore = ["ranks", "distributed"]


def fail_if_skipped(report):
    if report.skipped and "TEST_NO_SKIPS" in os.environ:
        report.outcome = "failed"
        report.longrepr = f"TEST_NO_SKIPS is set, but the test did not run: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture
def oldest():
    """The interpreter with Horovod and the oldest supported PyTorch, and the variables for it."""
    python = os.environ.get("TEST_HOROVOD_PYTHON") or pytest.skip(
        "it needs Horovod: install micromamba, or name its interpreter in TEST_HOROVOD_PYTHON"
    )
    return python, {"PYTHONPATH": os.environ["TEST_HOROVOD_PACKAGES"]}


@pytest.fixture
def without_backend():
    """The interpreter with the last PyTorch that has no `BackendBase`, and the variables for it."""
    python = os.environ.get("TEST_OLDER_PYTHON") or pytest.skip("it needs TEST_OLDER_PYTHON")
    return python, {}
