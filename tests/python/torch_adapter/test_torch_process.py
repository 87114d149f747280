"""A PyTorch program's life: forks, many inits, little shared memory, and the example."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import horovod.torch as hvd
import pytest
import torch
from torch.utils.data import DataLoader

from adapter_support import run_example
from jobs import MPIRUN, ON_LOOPBACK, ROOT, Job, needs_mpi, run, succeed
from torch_support import DEVICE, OneRank, assert_trains_like_one_process, fresh, train

EXAMPLE = ROOT / "examples/fashion_mnist_horovod.py"


def reduce_in_worker(_):
    try:
        hvd.allreduce(torch.ones(1))
    except hvd.HorovodInternalError as error:
        return str(error)


def test_a_data_loader_forks_while_operations_are_pending(torch_pair):
    def case(rank):
        names = ["first", "second"]
        mine = {name: torch.full([100_000], rank + 1.0, device=DEVICE) for name in names}
        handles = [hvd.allreduce_async_(mine[names[rank]], name=names[rank])]  # It cannot finish.
        workers = {"num_workers": 2, "multiprocessing_context": "fork"}
        for message in DataLoader(range(4), collate_fn=reduce_in_worker, **workers):
            assert "forked child" in message
        for values in DataLoader(range(4), **workers):
            assert hvd.allreduce(values, op=hvd.Sum) == 2 * values
        handles.append(hvd.allreduce_async_(mine[names[1 - rank]], name=names[1 - rank]))
        for handle in handles:
            assert (hvd.synchronize(handle) == 1.5).all()

    torch_pair.run(case)


def resources():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc holds on to some of the tensors that were freed.
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]
    return counts, pages * os.sysconf("SC_PAGESIZE")


@pytest.mark.alternate
@pytest.mark.full
def test_fifty_rounds_of_init_and_shutdown(torch_pair):
    def case(rank):
        world = OneRank()
        survivor = fresh(world)
        rounds = 50 if DEVICE == "cpu" else 5  # NCCL takes a second to start.
        for turn in range(rounds):
            hvd.shutdown()
            assert not hvd.is_initialized()
            hvd.init()
            values = torch.full([1 << 18], float(turn + rank), device=DEVICE)
            assert (hvd.allreduce(values) == turn + 0.5).all()
            assert_trains_like_one_process(lambda world: train(world, *fresh(world), [0, 1]))
            train(world, *survivor, [turn])
            if turn == rounds // 5:
                counts, memory = resources()
        counts_now, memory_now = resources()
        assert counts_now[0] <= counts[0] + 2  # A thread that has ended may still be listed.
        assert counts_now[1] == counts[1]
        if DEVICE == "cpu":
            assert memory_now - memory < 4 << 20  # One round's windows and tensors are 3 MiB.

    torch_pair.run(case)


def test_outside_a_job_backward_is_local_and_step_is_an_error(torch_pair):
    def case(rank):
        world = OneRank()
        model, optimizer = fresh(world)
        hvd.shutdown()
        try:
            world.loss(model, 0).backward()
            with pytest.raises(ValueError, match="has not been initialized"):
                optimizer.step()
            with pytest.raises(hvd.HorovodInternalError, match="has not been initialized"):
                hvd.allreduce(model[0].bias)
        finally:
            hvd.init()

    torch_pair.run(case)


def test_a_rank_that_leaves_fails_the_others_backward(torch_pair):
    def case(rank):
        model, optimizer = fresh(OneRank())
        train(OneRank(), model, optimizer)
        if rank == 0:
            with pytest.raises(hvd.HorovodInternalError, match="Horovod has been shut down"):
                train(OneRank(), model, optimizer)
        hvd.shutdown()
        hvd.init()
        hvd.broadcast_parameters(model.state_dict(), 0)
        train(OneRank(), model, optimizer)
        return [parameter.grad.tolist() for parameter in model.parameters()]

    first, second = torch_pair.run(case)
    assert first == second


@pytest.mark.full
def test_large_tensors_need_no_room_in_dev_shm():
    needs_mpi()
    if os.geteuid() != 0 or run("unshare", "--mount", "true").returncode != 0:
        assert not os.environ.get("CI"), "CI must be able to make mount namespaces"
        pytest.skip("mounting a small /dev/shm needs root, with CAP_SYS_ADMIN")

    def case(rank):
        hvd.init()
        room = os.statvfs("/dev/shm")
        assert room.f_blocks * room.f_frsize == 4 << 20
        pattern = torch.arange(1024.0)
        values = (pattern + rank).repeat(32 << 10)
        assert values.nbytes == 128 << 20
        assert (hvd.allreduce_(values).view(-1, 1024) == pattern + 1.5).all()
        assert (hvd.broadcast_(values.add_(rank), 2).view(-1, 1024) == pattern + 3.5).all()

    script = 'mount -t tmpfs -o size=4m tmpfs /dev/shm && "$@" && test -z "$(ls -A /dev/shm)"'
    launcher = ["unshare", "--mount", "sh", "-c", script, "sh", *MPIRUN, *ON_LOOPBACK]
    with Job("aaaa", init=False, launcher=launcher) as job:
        job.run(case)
        assert job.close() == 0


def test_the_example_learns(torch_pair):
    arguments = "--epochs=1", "--limit=4000", "--batch-size=32"
    [line], silence = torch_pair.run(lambda rank: run_example(EXAMPLE, *arguments))
    assert not silence
    assert line.startswith("epoch 1 on 2 ranks")
    assert float(line.split()[-1]) > 0.7


@pytest.mark.full
def test_the_example_trains_in_full():
    output = succeed(sys.executable, EXAMPLE, ranks=2, timeout=1200)
    assert float(output.split()[-1]) > 0.87
