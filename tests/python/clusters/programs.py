"""The programs that the tests of this folder run."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TRAIN = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples/train"
RESTARTED_DDP = ROOT / "tests/python/clusters/restarted_ddp.py"
PYTORCH_DIGITS = ROOT / "examples/pytorch_digits.py"


def assert_trained(output, ranks):
    """Checks what both training examples print."""
    assert re.search(rf"\b{ranks} ranks", output), output
    assert float(re.search(r"test accuracy (\S+)", output)[1]) >= 0.95, output


def assert_healthy(output, ranks, hosts):
    """Checks what `ringfuse doctor` prints."""
    assert f"Job: {ranks} ranks on {hosts} host" in output and "8 MiB: right" in output, output
