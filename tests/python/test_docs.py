"""The docs' recipes run, and the reference is complete."""

import re
import sys

from launching import HERE, run

import ringfuse.torch as hvd

DOCS = HERE.parent.parent / "docs"


def test_the_recipes_resume_bit_for_bit_and_count_each_sample_once(tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "pytorch-recipes.md").read_text())
    command = [sys.executable, "-c", "\n".join(blocks)]
    unbroken = run(2, [*command, tmp_path / "unbroken", 2])
    stopped = run(2, [*command, tmp_path / "resumed", 1])
    assert run(2, [*command, tmp_path / "resumed", 2]) == unbroken != stopped
    assert int(re.search(r"(\d+) of 101 are right", unbroken)[1]) > 90


def test_the_reference_has_every_name():
    text = (DOCS / "pytorch-api.md").read_text()
    names = [*hvd.__all__, *(f"elastic.{name}" for name in hvd.elastic.__all__)]
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
