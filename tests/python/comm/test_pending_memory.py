"""What a script may do to memory that an operation has yet to finish with."""

import gc
import weakref

import horovod.torch as hvd
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import ringfuse as rf
from jobs import on_ranks

COUNT = 1 << 22  # Memory of this size goes back to the system when it is freed.
CAN_PIN = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def while_pending(rank, start, change):
    """Rank 0 makes the change before rank 1 has submitted. Returns the handle."""
    if rank == 0:
        handle = start()
        change()
    rf.barrier()
    return start() if rank == 1 else handle


@pytest.mark.parametrize("change", ["data", "set_", "to"])
@pytest.mark.parametrize("call", ["allreduce_async_", "allreduce_async", "grouped", "allgather"])
@on_ranks("torch_pair")
def test_an_operation_holds_the_storage_that_its_tensor_gives_up(rank, call, change):
    model, bystanders = torch.nn.Module(), []
    model.weight = tensor = torch.nn.Parameter(torch.ones(COUNT))

    def start():
        if call == "grouped":
            return hvd.grouped_allreduce_async_([tensor])
        return hvd.allgather_async(tensor) if call == "allgather" else getattr(hvd, call)(tensor)

    @torch.no_grad()
    def give_up():
        if change == "to":
            model.to(torch.float16)
        elif change == "set_":
            tensor.set_(torch.ones(1))
        else:
            tensor.data = torch.ones(1)
        bystanders.extend(torch.full((COUNT,), 7.0) for _ in range(2))

    output = hvd.synchronize(while_pending(rank, start, give_up))
    assert (output[0] if call == "grouped" else output).eq(1).all()
    assert all(each.eq(7).all() for each in bystanders)


@pytest.mark.skipif(not CAN_PIN, reason="this release of torch cannot pin a storage")
@on_ranks("torch_pair")
def test_a_storage_cannot_be_resized_until_its_last_operation_is_waited_for(rank):
    whole = torch.ones(COUNT)
    storage, address = whole.untyped_storage(), whole.data_ptr()
    for handle in [hvd.allreduce_async_(half, op=hvd.Sum) for half in whole.chunk(2)]:
        with pytest.raises(RuntimeError, match="not resizable"):
            storage.resize_(0)
        hvd.synchronize(handle)
    assert (whole.data_ptr(), whole.eq(2).all()) == (address, True)
    assert whole.resize_(2 * COUNT)[:COUNT].eq(2).all()
    for count in 2 * COUNT, 2 * COUNT, 8, 7, 3 * COUNT:  # No pin has an earlier one's memory.
        storage.resize_(4 * count)
        part = torch.empty(0).set_(storage).fill_(1)
        handle = hvd.allreduce_async_(part, op=hvd.Sum)
        assert (storage.nbytes(), storage.data_ptr()) == (4 * count, part.data_ptr())
        assert hvd.synchronize(handle).eq(2).all()


@on_ranks("torch_pair")
def test_a_storage_that_has_moved_is_an_error_at_the_wait(rank):
    tensor = torch.ones(COUNT)
    handle = hvd.allreduce_async_(tensor)
    while not hvd.poll(handle):
        pass
    tensor.resize_(2 * COUNT)
    with pytest.raises(hvd.RingfuseError, match="resized or moved"):
        hvd.synchronize(handle)
    if not CAN_PIN:
        return
    tensor = torch.full((COUNT,), 1.0 + rank)
    handle = while_pending(rank, lambda: hvd.allreduce_async_(tensor), tensor.share_memory_)
    if rank == 1:
        assert hvd.synchronize(handle).eq(1.5).all()
        return
    with pytest.raises(hvd.RingfuseError, match="resized or moved"):
        hvd.synchronize(handle)


@on_ranks("torch_pair")
def test_a_numpy_array_cannot_be_resized_meanwhile_and_nothing_is_held_afterwards(rank):
    array = np.ones(8)
    handle = rf.allreduce_async_(array[2:])
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(COUNT, refcheck=False)
    rf.synchronize(handle)
    array.resize(COUNT, refcheck=False)
    tensor = torch.from_numpy(array)
    alive = weakref.ref(array)
    hvd.synchronize(hvd.allreduce_async_(tensor))
    del array, tensor
    assert alive() is None


@on_ranks("torch_pair")
def test_overlap_is_refused_until_the_wait_whatever_has_finished(rank):
    values = np.ones(8)
    first = rf.allreduce_async_(values[:5], op=rf.Sum, name="first")
    rf.barrier()  # By now it is complete.
    assert values[0] == 2
    for call in rf.allreduce_, rf.allreduce, rf.allgather, lambda x: rf.broadcast_async_(x, 0):
        with pytest.raises(ValueError, match=r"overlaps memory that allreduce\.first writes to"):
            call(values[4:])
    with pytest.raises(ValueError, match="overlaps memory"):
        hvd.allreduce(torch.from_numpy(values).view(torch.complex128).conj())
    rf.synchronize(first)
    reader = rf.allreduce_async(values, name="reader")
    assert rf.allreduce(values).tolist() == [2] * 5 + [1] * 3
    with pytest.raises(ValueError, match=r"allreduce\.reader reads"):
        rf.allreduce_(values)
    rf.synchronize(reader)
    with pytest.raises(ValueError, match="elements share memory"):
        rf.allreduce_(sliding_window_view(values, 3, writeable=True))
    with pytest.raises(ValueError, match="elements share memory"):
        hvd.allreduce_(torch.ones(8).unfold(0, 3, 2))
    columns = np.ones((COUNT // 4, 3))
    handles = [rf.allreduce_async_(column, op=rf.Sum) for column in columns.T]
    assert all((rf.synchronize(handle) == 2).all() for handle in handles)


@pytest.mark.parametrize("loss", ["a mismatch", "a shutdown"])
@on_ranks("torch_pair")
def test_memory_whose_handle_an_error_has_lost_is_used_again_in_order(rank, loss):
    tensor = torch.ones(2)
    if loss == "a mismatch":
        first = hvd.allreduce_async_(torch.ones(1 + rank), name="first")
        if rank == 0:
            hvd.allreduce_async_(tensor, op=hvd.Sum)
        with pytest.raises(hvd.MismatchError):
            hvd.synchronize(first)
        if rank == 1:  # So on rank 0 it was far from complete.
            hvd.allreduce_(tensor, op=hvd.Sum)
    else:
        hvd.allreduce_async_(tensor, op=hvd.Sum)
        hvd.barrier()
        hvd.shutdown()
        hvd.init()
    assert hvd.synchronize(hvd.allreduce_async_(tensor, op=hvd.Sum)).tolist() == [4, 4]
    tensor.resize_(COUNT)


@on_ranks("torch_pair")
def test_tied_weights_may_be_broadcast_twice_at_once_if_they_are_tied_on_the_root(rank):
    tied = np.full(3, rank)
    for handle in [rf.broadcast_async_(tied, 1, name) for name in "ab"]:
        assert rf.synchronize(handle).tolist() == [1, 1, 1]
    second = tied if rank == 0 else np.full(3, 5)
    handles = rf.broadcast_async_(tied, 1, "a"), rf.broadcast_async_(second, 1, "b")
    with pytest.raises(rf.MismatchError, match=r"rank 0 has the tensor of broadcast\.a"):
        rf.synchronize(handles[1])
    assert rf.synchronize(handles[0]).tolist() == [1, 1, 1]
    flat = torch.arange(6.0) * rank
    hvd.broadcast_parameters({"flat": flat, "head": flat[:4], "tail": flat[2:]}, 1)
    assert flat.tolist() == list(range(6))


@on_ranks("torch_pair")
def test_nothing_is_kept_for_a_tensor_that_is_gone(rank):
    def storages():
        gc.collect()
        return sum(type(each) is torch.UntypedStorage for each in gc.get_objects())

    before, tensors = storages(), [torch.ones(100 + i) for i in range(200)]
    list(map(hvd.synchronize, list(map(hvd.allreduce_async_, tensors))))
    del tensors
    assert storages() <= before
