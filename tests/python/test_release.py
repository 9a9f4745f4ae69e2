"""What the releases offer in Python, so that a script written against one keeps working.

release.txt lists the public names. Adding a name or an optional parameter never fails these tests.
If one fails, restore what it names, and do not edit the listing.
"""

import inspect
import re
from inspect import Parameter

import pytest
import torch
from launching import HERE

import ringfuse
import ringfuse.torch as hvd

LISTING = (HERE / "release.txt").read_text().splitlines()
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@pytest.fixture
def shut_down_afterwards():
    yield
    hvd.shutdown()


@pytest.fixture
def scope(shut_down_afterwards):
    """The names with which the lines of the listing begin: the modules, and one of each class."""
    hvd.init()
    model = torch.nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    return {
        "ringfuse": ringfuse,
        "hvd": hvd,
        "batch_norm": hvd.SyncBatchNorm(1),
        "object_state": hvd.elastic.ObjectState(),
        "optimizer": optimizer,
        "process_set": hvd.ProcessSet([0]),
        "sampler": hvd.elastic.ElasticSampler([0]),
        "torch_state": hvd.elastic.TorchState(model, optimizer),
    }


def check_parameters(released, present):
    """Checks that each call that the released function takes means the same to the present one."""
    old, new = (dict(inspect.signature(each).parameters) for each in (released, present))
    for place, (name, parameter) in enumerate(old.items()):
        if parameter.kind in VARIADIC:
            assert any(each.kind == parameter.kind for each in new.values()), f"{parameter} is gone"
            continue
        assert name in new, f"{name} is gone"
        if parameter.kind in POSITIONAL:
            assert list(new).index(name) == place, f"{name} has moved"
        kinds = (parameter.kind, Parameter.POSITIONAL_OR_KEYWORD)
        assert new[name].kind in kinds, f"{name} is {new[name].kind.description}"
        assert parameter.default in (Parameter.empty, new[name].default), (
            f"{name} has a new default"
        )
    for name, parameter in new.items():
        is_optional = parameter.default is not Parameter.empty or parameter.kind in VARIADIC
        assert name in old or is_optional, f"{name} is new and has no default"


def check_line(line, scope):
    name, parameters, value = re.fullmatch(r"([\w.]+)(?:\((.*)\)| = (.*))?", line).groups()
    present = eval(name, scope)
    module, _, last = name.rpartition(".")
    if module in ("hvd", "hvd.elastic"):
        assert last in eval(module, scope).__all__, "it is missing from __all__"
    if parameters is not None:
        check_parameters(eval(f"lambda {parameters}: None", scope), present)
    if value is not None:
        assert present == eval(value, scope), f"it is {present!r}"


def test_every_name_of_the_release_is_there_with_its_parameters(scope):
    faults = []
    for line in LISTING:
        try:
            if line and not line.startswith("#"):
                check_line(line, scope)
        except (AssertionError, AttributeError) as error:
            faults.append(f"{line}: {str(error).splitlines()[0]}")
    assert not faults, "\n".join(faults)


def test_the_classes_keep_their_bases(scope):
    assert issubclass(hvd.HorovodInternalError, RuntimeError)
    assert issubclass(hvd.SyncBatchNorm, torch.nn.modules.batchnorm._BatchNorm)
    assert issubclass(hvd.elastic.ElasticSampler, torch.utils.data.Sampler)
    assert issubclass(hvd.elastic.TorchState, hvd.elastic.ObjectState)
    assert isinstance(hvd.global_process_set, hvd.ProcessSet)
    assert isinstance(scope["optimizer"], torch.optim.SGD)


@pytest.mark.parametrize(
    "variable",
    [
        "HOROVOD_FUSION_THRESHOLD",
        "HOROVOD_LOG_LEVEL",
        "HOROVOD_STALL_CHECK_TIME_SECONDS",
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    ],
)
def test_horovods_settings_are_read(variable, monkeypatch, shut_down_afterwards):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(ValueError, match=variable):
        hvd.init()


def test_horovods_other_variables_are_known(monkeypatch, tmp_path, caplog, shut_down_afterwards):
    monkeypatch.setenv("HOROVOD_TIMELINE", str(tmp_path / "timeline.json"))
    monkeypatch.setenv("HOROVOD_DYNAMIC_PROCESS_SETS", "1")
    monkeypatch.setenv("HOROVOD_ABSENT", "1")
    hvd.init()
    hvd.shutdown()
    assert (tmp_path / "timeline.json").exists()
    assert re.findall(r"HOROVOD_\w+", caplog.text) == ["HOROVOD_ABSENT"]
