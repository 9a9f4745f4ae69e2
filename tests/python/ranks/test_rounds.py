"""A call that raises on one rank fails on the others, and the next call matches again."""

import inspect
import signal

import pytest
import torch
from torch import ones

import ringfuse.torch as hvd


class Unprintable:
    def __format__(self, _):
        raise KeyError("this is no name")


class UnprintableError(Exception):
    def __str__(self):
        raise KeyError("this has no message")


def failing_tensor(error, size):
    """A tensor that raises `error` where a call first makes a copy or an alias of it."""

    class Failing(torch.Tensor):
        def detach(self):
            raise error

    return ones(size).as_subclass(Failing)


def compressor(compress):
    return type("Compressor", (hvd.Compression.none,), {"compress": staticmethod(compress)})


def failing_compress(tensor):
    raise ZeroDivisionError


def communicating_compress(tensor):
    return tensor * hvd.allreduce(ones(1)), None


def wait(result):
    if callable(result):
        return result()
    return hvd.synchronize(result) if isinstance(result, int) else result


ON_TENSORS = [
    function
    for function in map(vars(hvd).get, hvd.__all__)
    if inspect.isfunction(function)
    and {"tensor", "tensors"} & {*inspect.signature(function).parameters}
]
# For each fault: a parameter that a collective needs to have it, the bad arguments, and the error.
FAULTS = {
    "average and op": ("average", {"average": True, "op": hvd.Sum}, ValueError),
    "wrong keyword": ("name", {"nonsense": 1}, TypeError),
    "missing tensor": ("name", {"tensor": None}, TypeError),
    "no tensor": ("name", {"tensor": lambda size: [1.0]}, (TypeError, AttributeError)),
    "no memory": ("name", {"tensor": lambda size: ones(size, device="meta")}, ValueError),
    "sparse": ("name", {"tensor": lambda size: ones(size).to_sparse()}, ValueError),
    "bool": ("op", {"tensor": lambda size: ones(size).bool()}, ValueError),
    "scalar": ("splits", {"tensor": lambda size: ones(()) * 1j}, ValueError),
    "out of memory": (
        "name",
        {"tensor": lambda size: ones(1).expand(1 << 60)},
        (RuntimeError, ValueError),
    ),
    "interrupt": (
        "name",
        {"tensor": lambda size: failing_tensor(KeyboardInterrupt, size)},
        (KeyboardInterrupt, ValueError),
    ),
    "unprintable error": (
        "name",
        {"tensor": lambda size: failing_tensor(UnprintableError, size)},
        (UnprintableError, ValueError),
    ),
    "op": ("op", {"op": "sum"}, ValueError),
    "negative op": ("op", {"op": -1}, ValueError),
    "type of factor": ("prescale_factor", {"prescale_factor": "2"}, TypeError),
    "infinite factor": ("postscale_factor", {"postscale_factor": torch.inf}, ValueError),
    "compressor": ("compression", {"compression": compressor(failing_compress)}, ZeroDivisionError),
    "root": ("root_rank", {"root_rank": 99}, ValueError),
    "splits": ("splits", {"splits": [0.5]}, ValueError),
    "process set": ("process_set", {"process_set": "all"}, AttributeError),
    "name": ("name", {"name": Unprintable()}, KeyError),
    "encoding of name": ("name", {"name": "\ud800"}, ValueError),
}
CASES = [
    pytest.param(function, *FAULTS[fault][1:], name, id=f"{function.__name__}, {fault}, {name}")
    for function in ON_TENSORS
    for fault in FAULTS
    for name in ([None] if "name" in fault else [None, "named"])
    if FAULTS[fault][0] in inspect.signature(function).parameters
    if (function, fault) != (hvd.sparse_allreduce_async, "sparse")
]


@pytest.fixture(autouse=True)
def the_next_calls_match(rank, size, several):
    yield
    own, total = torch.tensor([100.0 + rank]), sum(range(100, 100 + size))
    assert hvd.allreduce(own, op=hvd.Sum) == total


def check_all_fail(is_faulty, error, call):
    with pytest.raises(error if is_faulty else hvd.HorovodInternalError):
        wait(call())


def test_a_caught_error_does_not_pair_the_next_call_with_the_failed_one(rank):
    x, y = ones(2), 100 * ones(2)
    if rank == 0:
        with pytest.raises(ValueError):
            hvd.allreduce(x, average=True, op=hvd.Sum)
    else:
        with pytest.raises(hvd.HorovodInternalError, match="op supersedes average.*rank 0"):
            hvd.allreduce(x)
    assert hvd.allreduce(y).tolist() == [100, 100]


def test_the_table_has_every_collective_on_tensors():
    assert len(ON_TENSORS) == 23


@pytest.mark.parametrize(("function", "bad", "error", "name"), CASES)
def test_a_collective_on_tensors(rank, size, function, bad, error, name):
    parameters = inspect.signature(function).parameters

    def call(changes):
        is_sparse = function is hvd.sparse_allreduce_async
        good = {"name": name, "op": hvd.Sum, "root_rank": 0}
        given = {key: value for key, value in good.items() if key in parameters} | changes
        make = given.pop("tensor", lambda size: ones(size).to_sparse() if is_sparse else ones(size))
        if make is None:
            return function(**given)
        return function([make(size)] if "tensors" in parameters else make(size), **given)

    check_all_fail(rank == 1, error, lambda: call(bad if rank == 1 else {}))
    wait(call({}))


def test_a_failed_call_takes_its_round_in_its_own_process_set(rank, size):
    subset = hvd.add_process_set(range(1, size))
    with pytest.raises(
        hvd.HorovodInternalError if 0 < rank < size - 1 else (TypeError, ValueError)
    ):
        hvd.allgather(None if rank == size - 1 else ones(1), None, subset)
    assert rank == 0 or len(hvd.allgather(ones(1), None, subset)) == size - 1
    hvd.remove_process_set(subset)


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_compressor_that_makes_a_call_of_its_own(rank, fails_first):
    def compress(tensor):
        return failing_compress(tensor if fails_first else communicating_compress(tensor))

    own = compressor(compress if rank == 0 else communicating_compress)
    check_all_fail(rank == 0, ZeroDivisionError, lambda: hvd.allreduce(ones(1), compression=own))


def test_an_error_after_the_round_takes_no_second_round(rank):
    class Compressor(hvd.Compression.none):
        @staticmethod
        def decompress(tensor, ctx):
            return tensor * (1 / rank)

    if rank == 0:
        with pytest.raises(ZeroDivisionError):
            hvd.allreduce(ones(1), compression=Compressor)
    else:
        hvd.allreduce(ones(1), compression=Compressor)


@pytest.mark.parametrize(
    "forward",
    [
        hvd.allreduce,
        hvd.allgather,
        hvd.reducescatter,
        hvd.alltoall,
        lambda x: hvd.broadcast(x, 0),
        lambda x: hvd.SyncBatchNorm(1)(x[:, None]),
    ],
)
def test_a_backward_pass(rank, size, forward):
    result = forward(ones(size, requires_grad=True))
    gradient = torch.ones_like(result)
    gradient = gradient.to_sparse() if rank == 0 else gradient
    check_all_fail(rank == 0, (ValueError, RuntimeError), lambda: result.backward(gradient))


class Unloadable:
    """Unpickling it fails on rank 1."""

    def __reduce__(self):
        return eval, ("1 / (__import__('ringfuse.torch').torch.rank() - 1)",)


class Holder:
    def __init__(self, state_dict):
        self.state_dict, self.load_state_dict = state_dict, lambda state: None


def generator():
    return (each for each in [])


def sync(is_bad):
    state = hvd.elastic.ObjectState(value=1)
    state.value = generator() if is_bad else 1
    state.sync()


# Each function fails on the given rank if its argument is True.
OTHER_CALLS = [
    (0, lambda bad: hvd.broadcast_object(generator() if bad else None)),
    (0, lambda bad: hvd.broadcast_object(generator() if bad else None, name="named")),
    (1, lambda bad: hvd.broadcast_object(1, 99 if bad else 0)),
    (1, lambda bad: hvd.broadcast_object(*[] if bad else [1], name="named")),
    (1, lambda bad: hvd.allgather_object(generator() if bad else None)),
    (1, lambda bad: hvd.allgather_object(*[] if bad else [1], name="named")),
    (1, lambda bad: hvd.broadcast_parameters(3 if bad else [ones(1), ones(2)], 0)),
    (1, lambda bad: hvd.broadcast_parameters({"a": ones(1), "b": 3 if bad else ones(2)}, 0)),
    (1, lambda bad: hvd.broadcast_parameters({"a": ones(1), "b": ones(2)}, 99 if bad else 0)),
    (1, lambda bad: hvd.broadcast_parameters([ones(1)], *[] if bad else [0])),
    (
        1,
        lambda bad: hvd.broadcast_parameters([ones(1, device="meta" if bad else None), ones(2)], 0),
    ),
    (0, lambda bad: hvd.broadcast_optimizer_state(Holder(generator if bad else dict), 0)),
    (1, lambda bad: hvd.broadcast_optimizer_state(None if bad else Holder(dict), 0)),
    (1, lambda bad: hvd.broadcast_optimizer_state(Holder(lambda: [ones(1), Unloadable()]), 0)),
    (1, lambda bad: hvd.broadcast_optimizer_state(Holder(dict), 99 if bad else 0)),
    (0, sync),
    (1, lambda bad: hvd.add_process_set(["a"] if bad else [0])),
    (1, lambda bad: hvd.barrier(**{"nonsense": 1} if bad else {})),
    (1, lambda bad: hvd.SyncBatchNorm(1)(ones(2) if bad else ones(2, 1))),
]


@pytest.mark.parametrize(("faulty", "call"), OTHER_CALLS)
def test_a_call_of_another_sort(rank, faulty, call):
    errors = (AttributeError, TypeError, ValueError, ZeroDivisionError)
    check_all_fail(rank == faulty, errors, lambda: call(rank == faulty))
    hvd.barrier()


def test_an_interrupted_broadcast_of_parameters_still_reaches_the_others(rank):
    def interrupt(*_):
        raise TimeoutError

    tensors = [ones(1) * rank, ones(2) * rank]
    if rank == 0:
        handler = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(TimeoutError):
            hvd.broadcast_parameters(tensors, 0)
        signal.signal(signal.SIGALRM, handler)
    hvd.allreduce(ones(1), name="rank 0 has been interrupted")
    if rank != 0:
        hvd.broadcast_parameters(tensors, 0)
    assert torch.cat(tensors).tolist() == [0, 0, 0]
    assert hvd.allreduce(ones(3), op=hvd.Sum).tolist() == [hvd.size()] * 3


def test_join_and_sync_of_a_state_that_cannot_be_pickled():
    with pytest.raises((TypeError, hvd.HorovodInternalError), match="pickle"):
        hvd.join_and_sync(Holder(generator))


def test_the_compressor_of_an_optimizer(rank):
    weight = torch.nn.Parameter(ones(1))
    compression = compressor(failing_compress) if rank == 0 else hvd.Compression.none
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), compression=compression)
    weight.grad = ones(1)
    check_all_fail(rank == 0, ZeroDivisionError, optimizer.step)
