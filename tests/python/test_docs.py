"""The manual's Python examples run, and its reference has the true signatures.

A block with an import at its top level starts a program, and a block without one continues it.
"""

import inspect
import re
import sys

import pytest
import torch
from launching import HERE, finish, free_port, run, start

import ringfuse
import ringfuse.torch as hvd

ROOT = HERE.parent.parent


def read_programs():
    """The programs of all pages, under names such as "pytorch.md: Setting up"."""
    programs = {}
    for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        heading = name = None
        for part in re.findall(r"(?ms)^```.*?^```|^#+ [^\n]*", path.read_text()):
            if part.startswith("#"):
                heading = part.lstrip("# ")
            elif part.startswith("```python\n"):
                if re.search(r"(?m)^(import|from) ", part):
                    name = f"{path.name}: {heading}"
                    assert name not in programs, f"{name} has two programs"
                    programs[name] = ""
                programs[name] += part.removeprefix("```python\n").removesuffix("```")
    return programs


PROGRAMS = read_programs()
FIRST_JOB = "first-job.md: A first job"
RECIPE = "pytorch.md: Setting up"
STARTS_ITS_OWN_JOB = "pytorch.md: Starting without a launcher"
ELASTIC = "elastic.md: PyTorch"
# test_distributed.py runs the first under its own launcher, and clusters/ray_train.py the second.
ELSEWHERE = ["torch-distributed.md: accelerate launch", "clusters.md: Ray Train"]

# Importing PyTorch takes seconds, so each rank runs several programs, one after the other. Each
# program has a port of its own, or a rank could reach the store of the program before.
IN_TURN = """
import os, runpy, sys
import ringfuse.torch as hvd

for path, port in zip(sys.argv[1::2], sys.argv[2::2]):
    os.environ["MASTER_PORT"] = port
    os.chdir(os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")
    hvd.shutdown()
    print("finished", path)
"""


def run_in_turn(programs, options=""):
    """Runs each of a dict of paths and programs on two ranks, in its folder. Returns the output."""
    command = [sys.executable, "-c", IN_TURN]
    for path, program in programs.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(program)
        command += [path, free_port()]
    output = run(2, command, options)
    for path in programs:
        assert output.count(f"finished {path}\n") == 2, output
    return output


def test_the_examples_run_on_two_ranks(tmp_path):
    names = dict.fromkeys(PROGRAMS)
    for name in [RECIPE, STARTS_ITS_OWN_JOB, ELASTIC, *ELSEWHERE]:
        del names[name]
    output = run_in_turn({tmp_path / name / "train.py": PROGRAMS[name] for name in names})
    assert FIRST_JOB in names
    promised = re.findall(r"(?m)^\[\d\] .*", (ROOT / "docs/first-job.md").read_text())
    assert len(promised) == 2 and set(promised) <= set(output.splitlines()), output


def test_the_recipe_resumes_bit_for_bit_and_counts_each_sample_once(tmp_path):
    recipe = PROGRAMS[RECIPE]
    output = run_in_turn(
        {
            tmp_path / "unbroken" / "train.py": recipe,
            tmp_path / "broken" / "stop.py": recipe.replace('.pt", 2', '.pt", 1'),
            # Another seed would change the result, if the program did not load the checkpoint.
            tmp_path / "broken" / "resume.py": recipe.replace(
                "model = ", "torch.manual_seed(1)\nmodel = "
            ),
        }
    )
    unbroken, stopped, resumed = re.findall(r"(\d+) of 101 are right, .* is (\S+)", output)
    assert resumed == unbroken != stopped
    assert int(unbroken[0]) > 90


def test_the_elastic_example_runs_as_an_elastic_job(tmp_path):
    run_in_turn({tmp_path / "train.py": PROGRAMS[ELASTIC]}, "--min-ranks 1")


def test_the_example_that_starts_its_own_job_runs():
    finish(start([sys.executable, "-c", PROGRAMS[STARTS_ITS_OWN_JOB]]))


def read_reference():
    """Each name that the reference's tables define, with its parameters if it can be called."""
    entries = {}
    for row in re.findall(r"(?m)^\| `.*", (ROOT / "docs/pytorch-api.md").read_text()):
        first, _, other_forms, *_ = row.split("|")[1:]
        for name, parameters in re.findall(r"`([\w.]+)(\(.*?\))?`", first):
            entries[name] = parameters
        for form in re.findall(r"`(\w+)`", other_forms):
            entries[form] = parameters_of_form(form, parameters)
    return entries


def parameters_of_form(form, parameters):
    """The reference's rule for how a collective's other forms differ from the first."""
    if form.startswith("grouped_"):
        parameters = parameters.replace("(tensor,", "(tensors,")
    if form.endswith(("_", "_async")):
        parameters = parameters.replace(" compression=Compression.none,", "")
    return parameters


REFERENCE = read_reference()


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


@pytest.fixture
def scope():
    """The names with which the reference's entries begin."""
    hvd.init()
    sgd = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
    optimizer = hvd.DistributedOptimizer(sgd, shard=True)
    yield {**vars(hvd), "ringfuse": ringfuse, "optimizer": optimizer}
    hvd.shutdown()


def test_the_reference_has_the_signature_of_each_function(scope):
    documented, true = {}, {}
    for name, parameters in REFERENCE.items():
        value = eval(name, scope)
        if parameters or inspect.isroutine(value):
            documented[name] = parameters_of(eval(f"lambda {parameters[1:-1]}: None", scope))
            true[name] = parameters_of(value)
    assert documented == true


def test_the_reference_defines_exactly_the_public_names():
    first_words = {name.partition(".")[0] for name in REFERENCE}
    assert first_words == {*hvd.__all__, "ringfuse", "optimizer"}
    elastic = {name for name in REFERENCE if name.startswith("elastic.")}
    assert elastic == {f"elastic.{name}" for name in hvd.elastic.__all__}
