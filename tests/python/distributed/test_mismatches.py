"""A call on which the ranks disagree is an error that changes nothing, also if nobody waits."""

import pytest
import torch
import torch.distributed as dist

ONE_BYTE = [("float8_e4m3fn", "float8_e5m2"), ("bool", "uint8")]


@pytest.mark.parametrize("names", [it for it in ONE_BYTE if hasattr(torch, it[0])])
def test_types_that_travel_as_bytes_are_told_apart(rank, size, names):
    own = torch.ones(2).to(getattr(torch, names[rank == 1]))
    whole, both = own.new_zeros(2 * size), f"{names[0]}.*{names[1].replace('uint', 'u')}"
    with pytest.raises(dist.DistBackendError, match=both):
        dist.all_gather_into_tensor(whole, own)
    assert not whole.view(torch.uint8).any()
    if rank == 0:
        dist.send(own, 1)
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match=both):
            dist.recv(own, 0)


@pytest.mark.parametrize("name", ["gather", "all_gather", "all_to_all"])
def test_a_part_must_have_the_shape_that_its_receiver_expects(rank, size, name):
    own = torch.ones((3, 2) if rank == 1 else (2, 3))
    outputs = [torch.zeros(2, 3) for _ in range(size)]
    with pytest.raises(dist.DistBackendError, match=r"3, 2\].*2, 3\]|2, 3\].*3, 2\]"):
        if name == "gather":
            dist.gather(own, outputs if rank == 0 else None)
        else:
            getattr(dist, name)(outputs, own if name == "all_gather" else [own] * size)
    assert not any(each.any() for each in outputs)


def test_a_flat_output_takes_any_shape_with_its_elements(rank, size):
    for own, shape in [(torch.tensor(rank), (1,)), (torch.full((2, 3), rank), (6,))]:
        outputs = [own.new_empty(shape) for _ in range(size)]
        dist.all_gather(outputs, own)
        assert [each.unique().item() for each in outputs] == list(range(size))


def test_a_premul_sum_that_fails_does_not_scale_its_tensor(rank):
    for tensor in (torch.ones(rank + 1), torch.ones(2, dtype=torch.int32)):
        with pytest.raises((dist.DistBackendError, ValueError), match="f32|needs floats"):
            dist.all_reduce(tensor, dist._make_nccl_premul_sum(3.0))
        assert tensor.unique().item() == 1


@pytest.mark.parametrize("later", [dist.barrier, lambda: dist.all_reduce(torch.ones(1))])
def test_the_error_of_a_call_that_nobody_waits_for_is_raised_once_by_a_later_one(rank, later):
    dist.all_reduce(torch.ones(rank + 1), async_op=True)
    with pytest.raises(dist.DistBackendError, match=r"earlier all_reduce has failed.*f32\[1\]"):
        later()
    later()


def test_a_list_with_something_else_than_a_tensor_fails_on_all_ranks(rank, size):
    outputs = [torch.zeros(1) for _ in range(size)]
    if rank == 0:
        outputs[-1] = None
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    with pytest.raises(AttributeError if rank == 0 else dist.DistBackendError, match="NoneType"):
        backend.allgather([outputs], [torch.ones(1)]).wait()
    dist.barrier()
