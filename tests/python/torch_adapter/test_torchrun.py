"""Jobs that meet through a key-value store, and talk over TCP."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringfuse as rf
from jobs import Job, torchrun
from ringfuse._comm.store_rendezvous import join_through_store


@pytest.fixture(scope="module")
def launched():
    with Job("aab", init=False, **torchrun()) as job:
        yield job
        assert job.close() == 0


@pytest.mark.full
def test_fifty_rounds_are_correct_and_leak_nothing(launched):
    def case(rank):
        held = set()
        for turn in range(50):
            rf.init()
            assert (rf.rank(), rf.size(), rf.local_size()) == (rank, 3, [2, 2, 1][rank])
            values = np.arange(100_000.0)
            assert (rf.allreduce(values + turn * rank) == values + turn).all()
            rf.shutdown()
            held.add((len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))))
        # A thread that has been joined may still be listed for a moment.
        descriptors, threads = zip(*held)
        return len(set(descriptors)), max(threads) - min(threads) <= 2

    assert launched.run(case) == [(1, True)] * 3


@pytest.mark.alternate
@pytest.mark.full
def test_some_ranks_make_a_job_of_their_own(launched):
    def case(rank):
        with pytest.raises(ValueError, match="comm must list rank"):
            rf.init(comm=[rank, 3])
        rf.init(comm=[1] if rank == 1 else [2, 0])
        gathered = rf.allgather([rank]).tolist()
        rf.shutdown()
        return gathered

    assert launched.run(case) == [[2, 0], [1], [2, 0]]


class DictStore:
    def __init__(self):
        self.values = {}
        self._changed = threading.Condition()

    def set(self, key, value):
        with self._changed:
            self.values[key] = value.encode() if isinstance(value, str) else value
            self._changed.notify_all()

    def get(self, key):
        with self._changed:
            assert self._changed.wait_for(lambda: key in self.values, 60)
            return self.values[key]

    def add(self, key, amount):
        with self._changed:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]


def test_a_store_that_holds_an_earlier_jobs_keys_serves_again():
    store = DictStore()
    stale_read = threading.Event()

    def add(key, amount):
        stale_read.set()
        return DictStore.add(store, key, amount)

    def member(rank):
        if rank == 0 and store.add is add:
            assert stale_read.wait(60)
        communicator = join_through_store(store, rank, 3)
        communicator.barrier()
        return communicator.rank(), communicator.size(), communicator.transport()

    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(member, range(3))) == [(rank, 3, "tcp") for rank in range(3)]
        store.add = add


def test_the_ranks_of_one_host_put_only_a_name_in_the_store(monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    store = DictStore()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda rank: join_through_store(store, rank, 2).rank(), (0, 1))) == [
            0,
            1,
        ]
    exchanged = [key.split("/")[2] for key in store.values if key.count("/") == 3]
    assert sorted(exchanged) == ["0", "0", "here"]


def test_a_failure_of_the_store_reaches_the_caller():
    class Broken(DictStore):
        def get(self, key):
            raise TimeoutError(key)

    with pytest.raises(TimeoutError, match="ringfuse/meeting"):
        join_through_store(Broken(), 1, 2)
    with pytest.raises(ValueError, match="a job of 2 ranks has no rank 2"):
        join_through_store(DictStore(), 2, 2)
