"""`init(comm=...)`: a job of some of the launcher's ranks."""

import pytest

import ringfuse as rf
from jobs import RINGFUSE, Job


def members(rank, comm):
    rf.init(comm)
    gathered = rf.allgather([rank]).tolist()
    assert gathered[rf.rank()] == rank
    rf.shutdown()
    return gathered


def by_lists(rank):
    for comm, message in (
        ([rank, rank], f"lists rank {rank} twice"),
        ([rank, 3], "the launcher started ranks 0 to 2"),
        ([(rank + 1) % 3], f"does not list rank {rank}"),
        ([0.5], "a list of ranks or an mpi4py communicator"),
        ("0", "a list of ranks or an mpi4py communicator"),
    ):
        with pytest.raises(ValueError, match=message):
            rf.init(comm)
    return members(rank, [1] if rank == 1 else [2, 0]), members(rank, [])


def by_communicators(rank):
    from mpi4py import MPI

    with pytest.raises(ValueError, match="an intracommunicator that includes this rank"):
        rf.init(MPI.COMM_NULL)
    part = MPI.COMM_WORLD.Split(rank % 2, -rank)
    rf.init(part)
    assert (rf.mpi_enabled(), rf.gloo_enabled(), rf.mpi_threads_supported()) == (True, False, True)
    in_part = members(rank, part)
    own = rf.ProcessSet(part)
    rf.init(MPI.COMM_WORLD, process_sets=[own])
    assert rf.allgather([rank], process_set=own).tolist() == sorted(in_part)
    return in_part, members(rank, MPI.COMM_WORLD)


EXPECTED = [(part, [0, 1, 2]) for part in ([2, 0], [1], [2, 0])]


def test_over_mpi():
    with Job("aab", init=False) as job:
        assert job.run(by_lists) == job.run(by_communicators) == EXPECTED
        assert job.close() == 0


def test_over_tcp():
    with Job("aab", init=False, launcher=[RINGFUSE, "run", "--gloo"]) as job:
        assert job.run(by_lists) == EXPECTED
        assert job.close() == 0
