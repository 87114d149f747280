"""Starting and ending: launchers, settings, and sharing MPI with mpi4py."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import ringfuse as rf
from jobs import Job, run, succeed


def test_with_no_launcher_there_is_one_rank_and_no_mpi():
    program = """
import ringfuse as rf
rf.init(); rf.init()
libraries = open("/proc/self/maps").read()
print(rf.rank(), rf.size(), rf.allreduce([2.5]), "libmpi" in libraries, "libdnnl" in libraries)
"""
    assert succeed(sys.executable, "-c", program) == "0 1 [2.5] False False\n"


def test_calls_outside_a_job_say_so():
    assert not rf.is_initialized()
    for call in (rf.rank, rf.barrier, rf.stop_timeline, lambda: rf.allreduce(1)):
        with pytest.raises(ValueError, match="has not been initialized"):
            call()


def test_a_bad_setting_is_named_and_can_be_corrected(monkeypatch):
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "64MB")
    with pytest.raises(ValueError, match="HOROVOD_FUSION_THRESHOLD is '64MB', but it must be a"):
        rf.init()
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "64")
    rf.init()
    assert rf.is_initialized()
    rf.shutdown()


def test_settings_that_differ_between_ranks_are_refused():
    def case(rank):
        os.environ["RINGFUSE_ALGORITHM"] = ["auto", "ring"][rank]
        with pytest.raises(ValueError, match=r"ALGORITHM .*: rank 0 has auto; rank 1 has ring"):
            rf.init()
        os.environ.update(RINGFUSE_ALGORITHM="auto", HOROVOD_AUTOTUNE=str(rank))
        with pytest.raises(ValueError, match=r"AUTOTUNE.*: rank 0 has 0; rank 1 has 1"):
            rf.init()

    with Job("aa", init=False) as job:
        assert job.run(case) == [None, None]


def test_a_launcher_is_never_taken_for_many_jobs_of_one(tmp_path):
    start = [sys.executable, "-c", "import ringfuse; ringfuse.init()"]
    assert "Horovod's own launcher" in run(*start, HOROVOD_SIZE="2").stderr
    alone = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self"}
    assert "has 4 ranks, but MPI sees 1" in run(*start, PMI_SIZE="4", **alone).stderr

    without_mpi = shutil.ignore_patterns("libringfuse_mpi*")
    shutil.copytree(Path(rf.__file__).parent, tmp_path / "ringfuse", ignore=without_mpi)
    succeed(*start, cwd=tmp_path)
    assert "MPI module did not load" in run(*start, cwd=tmp_path, ranks=2).stderr


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_init_and_shutdown_repeat_and_leak_nothing(hosts):
    def case(rank):
        held = []
        for turn in range(10):
            rf.init()
            assert rf.allreduce(turn, op=rf.Sum) == turn * len(hosts)
            unmatched = rf.allreduce_async([1], name=f"only on {rank}")
            rf.poll(unmatched)
            rf.shutdown()
            with pytest.raises(rf.ShutdownError):
                rf.synchronize(unmatched)
            segments = Path("/proc/self/maps").read_text().count("memfd:ringfuse")
            held.append((len(os.listdir("/proc/self/fd")), segments))
        assert set(held[1:]) == {(held[1][0], 0)}

    with Job(hosts, init=False) as job:
        job.run(case)
        assert job.close() == 0


@pytest.mark.quick_only("ringfuse", "funneled")
@pytest.mark.parametrize("first", ["ringfuse", "multiple", "serialized", "funneled"])
def test_mpi4py_works_alongside_whichever_starts_mpi(first):
    def case(rank):
        import mpi4py

        if first == "ringfuse":
            rf.init()
        else:
            mpi4py.rc.thread_level = first
        from mpi4py import MPI

        rf.init()
        mine = np.arange(100_000.0) + rank
        handle = rf.allreduce_async(mine, op=rf.Sum)
        theirs = MPI.COMM_WORLD.allreduce(mine)
        while not rf.poll(handle):
            pass
        assert (rf.synchronize(handle) == theirs).all()
        rf.shutdown()
        return MPI.COMM_WORLD.allreduce(1)

    with Job("ab", init=False) as job:
        assert job.run(case) == [2, 2]
        assert job.close() == 0


def test_all_ranks_fall_back_together_when_one_has_no_shared_memory(capfd):
    def case(rank):
        from mpi4py import MPI  # noqa: F401 - MPI makes its own files before the limit applies.

        if rank == 0:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        rf.init()
        return rf.local_size(), set(rf.allreduce(np.ones(100_000), op=rf.Sum))

    with Job("aaa", init=False) as job:
        assert job.run(case) == [(3, {3})] * 3
    assert "all ranks will use the slower network path" in capfd.readouterr().err
