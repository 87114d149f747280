"""How the groups of `torch.distributed` start and end."""

import gc
import inspect
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import ringfuse
from jobs import RINGFUSE, needs_mpi, succeed, unused_port
from torch_support import DEVICE


def gathered(value, group=None):
    parts = [torch.zeros((), dtype=torch.int64, device=DEVICE) for _ in range(group.size())]
    dist.all_gather(parts, torch.tensor(value, device=DEVICE), group)
    return [part.item() for part in parts]


def transport_of_world():
    return dist.group.WORLD._get_backend(torch.device("cpu")).communicator.transport()


@pytest.mark.alternate
@pytest.mark.full
def test_each_launcher_brings_its_transport(torchrun_pair, mpirun_trio):
    needs_mpi()

    def case(rank):
        transport = transport_of_world()
        return dist.get_rank(), dist.get_world_size(), dist.get_backend(), transport

    assert torchrun_pair.run(case) == [(rank, 2, "ringfuse", "tcp") for rank in range(2)]
    assert mpirun_trio.run(case) == [(rank, 3, "ringfuse", "mpi") for rank in range(3)]


def test_groups_overlap_and_end_one_by_one(mpirun_trio):
    def case(rank):
        memberships = [0, 1], [1, 2], [2, 0], [1], [0, 1, 2], [0, 1]
        groups = [(sorted(ranks), dist.new_group(ranks)) for ranks in memberships]
        mine = [(ranks, group) for ranks, group in groups if rank in ranks]
        values = [torch.tensor([rank + 1], device=DEVICE) for _ in mine]
        works = [dist.all_reduce(v, group=g, async_op=True) for v, (_, g) in zip(values, mine)]
        for work, value, (ranks, group) in zip(works, values, mine):
            work.wait()
            assert value.item() == sum(ranks) + len(ranks)
            assert dist.get_rank(group) == ranks.index(rank)
            dist.broadcast(value.fill_(rank), ranks[-1], group)
            assert value.item() == ranks[-1]
            assert gathered(rank, group) == ranks
            dist.destroy_process_group(group)
        assert gathered(rank, dist.group.WORLD) == [0, 1, 2]

    mpirun_trio.run(case)


def test_another_back_end_needs_the_store(torchrun_pair, mpirun_trio):
    def case(rank):
        dist.all_reduce(value := torch.tensor(rank + 1), group=dist.new_group(backend="gloo"))
        return value.item()

    assert torchrun_pair.run(case) == [3, 3]
    needs_mpi()  # Without it `ringfuse run` starts the job, and keeps a store.
    with pytest.raises(AssertionError, match="set MASTER_ADDR and MASTER_PORT"):
        mpirun_trio.run(case)


def test_a_group_may_reorder_the_ranks(torchrun_pair):
    if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        pytest.skip("this torch sorts the ranks of every group")

    def case(rank):
        group = dist.new_group([1, 0], sort_ranks=False)
        dist.broadcast(value := torch.tensor(rank, device=DEVICE), 1, group)
        return gathered(rank, group), value.item()

    assert torchrun_pair.run(case) == [([1, 0], 1)] * 2


def test_a_rank_that_leaves_fails_the_others_futures(torchrun_pair):
    def case(rank):
        group = dist.new_group()
        if rank == 0:
            future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        dist.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="shut down"):
                future.wait()
            with pytest.raises(ringfuse.ShutdownError):
                dist.barrier(group)
        dist.destroy_process_group(group)

    torchrun_pair.run(case)


def test_every_way_to_start_repeats_and_leaks_nothing(torch_pair, tmp_path):
    needs_mpi()
    port = unused_port()

    def case(rank):
        earlier = set(threading.enumerate())

        def round_of(transport, **options):
            dist.init_process_group("ringfuse", **options)
            assert transport_of_world() == transport
            assert gathered(rank, dist.new_group()) == [0, 1]
            dist.barrier(async_op=True).get_future().wait()
            dist.destroy_process_group()
            gc.collect()
            for thread in set(threading.enumerate()) - earlier:
                if thread.name == "ringfuse-stacks":  # Shutdown wakes it, and does not wait.
                    thread.join(10)
            return len(os.listdir("/proc/self/fd")), threading.active_count()

        assert len({round_of("mpi") for _ in range(5)}) == 1
        round_of("tcp", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            round_of("mpi")
        finally:
            del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        if torch.__version__ >= "2.16":  # Some earlier releases take only a GPU, or no device.
            index = torch.cuda.current_device() if DEVICE == "cuda" else 0
            round_of("mpi", device_id=torch.device(DEVICE, index))

    torch_pair.run(case)


def test_without_a_launcher_torch_still_asks_for_the_rank():
    with pytest.raises(ValueError, match="RANK expected"):
        dist.init_process_group("ringfuse")


def test_a_program_need_not_import_ringfuse_nor_destroy_its_group(tmp_path):
    program = """
import os, sys, torch, torch.distributed as dist
if not hasattr(dist.Backend, "_ensure_backend_registered"):  # It reads the entry points.
    import ringfuse.torch
rank = int(os.environ["HOROVOD_RANK"])
dist.init_process_group("ringfuse", f"file://{sys.argv[1]}", rank=rank, world_size=2)
print("sum", dist.all_reduce(torch.ones(()), async_op=True).get_future().wait()[0].item())
dist.barrier()
if rank == 0:
    dist.barrier(async_op=True).get_future()  # It is still pending at the exit.
"""
    launcher = RINGFUSE, "run", "--gloo", "-np", 2
    output = succeed(*launcher, sys.executable, "-c", program, tmp_path / "store")
    assert output.count("sum 2.0") == 2
