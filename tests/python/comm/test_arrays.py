"""How arrays get in and out: DLPack, lifetimes, sizes and bad arguments."""

import gc
import weakref

import numpy as np
import pytest

import ringfuse as rf
from jobs import Job


class OnlyOldDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnlyDLPack(OnlyOldDLPack):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_torch_tensors_cross_without_a_copy_and_come_back_as_torch(pair):
    def case(rank):
        import torch

        for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.complex64):
            base = torch.arange(48).reshape(2, 2, 3, 4).to(dtype)
            whole = (base * (rank + 1)).contiguous(memory_format=torch.channels_last)
            summed = rf.allreduce(whole[1:], op=rf.Sum)
            assert (type(summed), summed.dtype) == (torch.Tensor, dtype)
            assert torch.equal(summed, 3 * base[1:])
            rf.allreduce_(whole[1:], op=rf.Sum)
            assert torch.equal(whole, torch.cat([(rank + 1) * base[:1], 3 * base[1:]]))
        assert rf.allgather(torch.tensor([rank == 1])).tolist() == [False, True]
        assert rf.allreduce(torch.tensor(2.0 * rank)).shape == ()
        assert rf.allreduce(torch.ones(2), compression=rf.Compression.fp16).dtype == torch.float32
        assert not rf.allreduce(torch.ones(2, requires_grad=True)).requires_grad
        with pytest.raises(ValueError, match="unsupported dtype"):
            rf.allreduce(torch.ones(1).to(torch.float8_e5m2))

    pair.run(case)


def test_any_dlpack_producer_will_do(pair):
    def case(rank):
        for wrapper in (OnlyOldDLPack, OnlyDLPack):
            array = np.arange(6)
            rf.allreduce_(wrapper(array[::2]), op=rf.Sum)
            assert array.tolist() == [0, 1, 4, 3, 8, 5]
            assert rf.broadcast(wrapper(array + rank), 1).tolist() == [1, 2, 5, 4, 9, 6]
        array.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            rf.allreduce_(OnlyDLPack(array))

    pair.run(case)


def test_arrays_live_while_in_use_and_no_longer(pair):
    def case(rank):
        for wrap in (np.asarray, OnlyDLPack):
            array = np.full(1_000_000, rank)
            alive = weakref.ref(array)
            handle = rf.allreduce_async(wrap(array), op=rf.Sum)
            del array
            gc.collect()
            assert alive() is not None
            assert (rf.synchronize(handle) == 1).all()
            assert alive() is None
            assert rf.synchronize(handle) is None

    pair.run(case)


def test_bad_arguments_name_their_cause_and_spoil_nothing(pair):
    def case(rank):
        ones, frozen = np.ones(3), np.ones(3)
        frozen.flags.writeable = False
        refusals = [
            (TypeError, "not list", lambda: rf.allreduce_([1.0])),
            (TypeError, "not NoneType", lambda: rf.allreduce(None)),
            (TypeError, "did you mean name='loss'", lambda: rf.allreduce(ones, "loss")),
            (TypeError, "did you mean op=", lambda: rf.allreduce(ones, rf.Sum)),
            (TypeError, "Compression.fp16", lambda: rf.allreduce(ones, compression="fp16")),
            (TypeError, "not function", lambda: rf.span(lambda: None)),
            (ValueError, "same memory", lambda: rf.grouped_allreduce_([ones, ones])),
            (ValueError, "invalid root rank", lambda: rf.broadcast(ones, 2**40)),
            (TypeError, "name must be a string", lambda: rf.allgather(ones, name=3)),
            (ValueError, "read-only", lambda: rf.broadcast_(frozen, 0)),
            (ValueError, "unsupported dtype object", lambda: rf.allreduce(ones.astype(object))),
            (ValueError, "byte order", lambda: rf.allreduce(ones.astype(">f4"))),
            (ValueError, "bool tensors cannot be reduced", lambda: rf.allreduce(ones > 0)),
            (ValueError, "must be Average, Sum", lambda: rf.allreduce(ones, op=6)),
            (ValueError, "not both", lambda: rf.allreduce(ones, average=True, op=rf.Sum)),
            (ValueError, "invalid root rank 2", lambda: rf.broadcast(ones, 2)),
            (ValueError, "does not exist", lambda: rf.barrier(process_set=[0])),
            (ValueError, "unknown", lambda: rf.poll(-1)),
        ]
        for error, text, call in refusals:
            with pytest.raises(error, match=text):
                call()
        with pytest.warns(DeprecationWarning, match="average"):
            assert rf.allreduce(1, average=False) == 2

        handle = rf.allreduce_async(ones, name="twice")
        with pytest.raises(ValueError, match="same name as another tensor"):
            rf.allreduce_async(ones, name="twice")
        assert rf.synchronize(handle).tolist() == [1, 1, 1]

    pair.run(case)


@pytest.mark.full
@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_more_than_two_gibibytes(hosts):
    def case(rank):
        pattern = np.arange(101, dtype=np.uint8)
        tensor = np.tile(pattern + rank, ((1 << 31) // 101 + 1000, 1))

        def holds(rows, row):
            return all((part == row).all() for part in np.array_split(rows, 64))

        rf.allreduce_(tensor, op=rf.Sum)
        assert holds(tensor, 2 * pattern + 1)
        tensor += rank
        rf.broadcast_(tensor, 1)
        assert holds(tensor, 2 * pattern + 2)
        gathered = rf.allgather(tensor if rank == 0 else pattern[None])
        assert gathered.shape == (len(tensor) + 1, 101)
        assert holds(gathered[:-1], 2 * pattern + 2)
        assert holds(gathered[-1:], pattern)

    with Job(hosts) as job:
        assert job.run(case) == [None, None]
