"""Prints what each operation, gradient and error gives, as JSON: parity.py horovod|ringfuse"""

import importlib
import json
import sys

import torch
from torch import nn, ones

hvd = importlib.import_module(f"{sys.argv[1]}.torch")
subset = hvd.ProcessSet([1, 2])
hvd.init(process_sets=[subset])
rank, size, results = hvd.rank(), hvd.size(), {}


def plain(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense()
        return [str(value.dtype), list(value.shape), value.double().round(decimals=4).tolist()]
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(plain, value)]
    return value


def note(name, call, /, *arguments, **options):
    try:
        results[name] = plain(call(*arguments, **options))
    except Exception as error:
        results[name] = {"raises": [each.__name__ for each in type(error).__mro__]}


def own(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) % 5 - rank * 2).to(dtype)


def waited(start):
    return lambda *arguments, **options: hvd.synchronize(start(*arguments, **options))


def gradient(call, *shape):
    tensor = own(*shape).requires_grad_()
    result = call(tensor)
    (result * own(*result.shape)).sum().backward()
    return tensor.grad


def trained(make=torch.optim.SGD, passes=1, **options):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(9, 3, sparse=make is torch.optim.SGD), nn.Linear(3, 1))
    optimizer = hvd.DistributedOptimizer(
        make(model.parameters(), lr=0.01 * (rank + 1)),
        model.named_parameters(),
        backward_passes_per_step=passes,
        **options,
    )
    hvd.broadcast_parameters(model.state_dict(), 1)
    optimizer.param_groups[0]["lr"] = hvd.broadcast_object(optimizer.param_groups[0]["lr"], 1)
    for step in range(4):
        optimizer.zero_grad()
        for index in range(passes):
            model(torch.tensor([rank, step + index])).square().mean().backward()
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 0)
    return model.state_dict(), optimizer.state_dict()["state"]


for query in ["rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"]:
    note(query, getattr(hvd, query))
for dtype in (torch.float16, torch.float32, torch.float64, torch.int32, torch.int64):
    for op in ("Sum", "Min", "Max", "Product"):
        note(f"{op} {dtype}", hvd.allreduce, own(2, 3, dtype=dtype), op=getattr(hvd, op))
    note(f"Average {dtype}", hvd.allreduce, own(2, 3, dtype=dtype))
    scales = {"prescale_factor": 1.5, "postscale_factor": 0.75}
    note(f"scaled {dtype}", hvd.allreduce, own(7, dtype=dtype), op=hvd.Sum, **scales)
    note(f"allgather {dtype}", hvd.allgather, own(rank, 2, dtype=dtype))
    note(f"broadcast {dtype}", hvd.broadcast, own(3, dtype=dtype), 2)
    note(f"alltoall {dtype}", hvd.alltoall, own(2 * size, 2, dtype=dtype))
    note(f"reducescatter {dtype}", hvd.reducescatter, own(5, 2, dtype=dtype), op=hvd.Sum)
for name in ("allreduce", "allreduce_", "allgather", "reducescatter"):
    start = name.rstrip("_") + "_async" + "_" * name.endswith("_")
    note(name, getattr(hvd, name), own(5))
    note(start, waited(getattr(hvd, start)), own(5))
    note(f"grouped_{name}", getattr(hvd, f"grouped_{name}"), [own(5), own(4, 2)])
    note(f"grouped_{start}", waited(getattr(hvd, f"grouped_{start}")), [own(5), own(4, 2)])
note("by position", hvd.allreduce_, own(3), None, "name", hvd.Sum)
note("old average", hvd.allreduce, own(3), False)
note("fp16", hvd.allreduce, own(3) / 8, compression=hvd.Compression.fp16, op=hvd.Sum)
note("broadcast_", hvd.broadcast_, own(3), 1)
note("broadcast_async", waited(hvd.broadcast_async), own(3), 1)
note("broadcast_async_", waited(hvd.broadcast_async_), own(3), 1)
note("splits", hvd.alltoall, own(9), list(range(size)))
note("alltoall_async", waited(hvd.alltoall_async), own(size))
note("sparse", lambda: hvd.sparse_allreduce_async(own(4).to_sparse(), "sparse", hvd.Average)())
note("objects", hvd.allgather_object, {"rank": rank})
note("set", lambda: (subset.size(), subset.included(), subset.ranks, subset.process_set_id))
note("rank in the set", subset.rank)

for name, call in {
    "allreduce": lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0),
    "grouped_allreduce": lambda x: hvd.grouped_allreduce([x, 2 * x])[1],
    "allgather": hvd.allgather,
    "grouped_allgather": lambda x: hvd.grouped_allgather([x, 2 * x])[1],
    "broadcast": lambda x: hvd.broadcast(x, 1),
    "alltoall": lambda x: hvd.alltoall(x, [1, 2, 3])[0],
    "reducescatter": hvd.reducescatter,
    "reducescatter's sum": lambda x: hvd.reducescatter(x, op=hvd.Sum, postscale_factor=0.5),
}.items():
    note(f"gradient of {name}", gradient, call, 6, 2)

note("optimizer", trained)
note("sparse as dense", trained, sparse_as_dense=True, op=hvd.Sum)
note("passes", trained, torch.optim.Adam, passes=2, gradient_predivide_factor=2.0)
note("groups", trained, torch.optim.Adam, groups=2)

layer = nn.Linear(1, 1)
for name, call in {
    "shapes": lambda: hvd.allreduce(ones(1 + rank)),
    "types": lambda: hvd.allreduce(ones(1).double() if rank else ones(1)),
    "roots": lambda: hvd.broadcast(ones(1), rank),
    "rows": lambda: hvd.allgather(ones(1, 1 + rank)),
    "root": lambda: hvd.broadcast(ones(1), size),
    "average and op": lambda: hvd.allreduce(ones(1), average=True, op=hvd.Sum),
    "bool": lambda: hvd.allreduce(ones(1).bool()),
    "uneven": lambda: hvd.alltoall(ones(size + 1)),
    "splits": lambda: hvd.alltoall(ones(2), [1] * size),
    "type of splits": lambda: hvd.alltoall(ones(size), ones(size)),
    "scalar": lambda: hvd.reducescatter(ones(())),
    "Adasum": lambda: hvd.reducescatter(ones(size), op=hvd.Adasum),
    "handle": lambda: hvd.poll(10**6),
    "set twice": lambda: hvd.add_process_set([1, 2]),
    "names missing": lambda: hvd.DistributedOptimizer(
        torch.optim.SGD(layer.parameters(), 1), [("a", layer.bias)]
    ),
    "names twice": lambda: hvd.DistributedOptimizer(
        torch.optim.SGD(layer.parameters(), 1), [("a", layer.bias), ("a", layer.weight)]
    ),
}.items():
    note(f"error: {name}", call)
# Last, because Horovod numbers unnamed calls over all process sets, and would stall after these.
if subset.included():
    note("set's sum", hvd.allreduce, own(2), name="in set", op=hvd.Sum, process_set=subset)
    note("set's root", hvd.broadcast, own(2), 2, "in set", subset)
    note("root outside", hvd.broadcast, own(2), 0, "outside", subset)
else:
    note("caller outside", hvd.allreduce, own(2), name="outside", process_set=subset)
if rank == 0:
    handle = hvd.allreduce_async(ones(1), name="twice")
    note("error: name in flight", hvd.allreduce_async, ones(1), name="twice")
hvd.barrier()
hvd.synchronize(handle if rank == 0 else hvd.allreduce_async(ones(1), name="twice"))

everyone = hvd.allgather_object(results, "results")
if rank == 1:
    everyone[1]["while the others have joined"] = plain(hvd.allreduce(ones(2) * 3, name="last"))
everyone[1]["last"] = hvd.join()
if rank == 1:
    print("RESULTS", json.dumps(everyone))
