"""Jobs across network namespaces, which are separate hosts to MPI and to Ringfuse."""

import json
import time

import numpy as np
import pytest

import ringfuse as rf
from jobs import succeed
from namespaces import NAME, TESTHOSTS


def sums_exactly(rank):
    for count in (1, 1000, 3_000_001):
        everyone = [np.random.default_rng(r).integers(-99, 99, count) for r in range(rf.size())]
        for dtype in ("f4", "f2", "i8"):
            assert (rf.allreduce(everyone[rank].astype(dtype), op=rf.Sum) == sum(everyone)).all()
        assert (rf.broadcast(everyone[rank], rf.size() - 1) == everyone[-1]).all()
    gathered = rf.allgather(np.full(50_000 * rank, rank))
    assert np.bincount(gathered).tolist() == [50_000 * r for r in range(rf.size())]
    return rf.local_size()


@pytest.mark.quick_only("ranks_on_hosts1-algorithms1")
@pytest.mark.parametrize(
    ("ranks_on_hosts", "algorithms"),
    [
        ((2, 3), {"shm+ring", "shm+with_digest", "shm+direct"}),
        ((1, 1, 1), {"ring", "with_digest", "direct"}),
    ],
)
def test_results_are_exact(launch, tmp_path, ranks_on_hosts, algorithms):
    trace = tmp_path / "trace.json"
    with launch(ranks_on_hosts, HOROVOD_TIMELINE=str(trace)) as job:
        assert job.run(sums_exactly) == [n for n in ranks_on_hosts for _ in range(n)]
        assert job.close() == 0
    transfers = [e for e in json.loads(trace.read_text()) if e["name"] == "MPI_ALLREDUCE"]
    assert {event["args"]["algorithm"] for event in transfers} == algorithms
    assert {event["pid"] for event in transfers} == set(range(job.size))


@pytest.mark.quick_only("2-no heartbeat for 2 s")
@pytest.mark.parametrize(
    ("deadline", "message"), [(2, "no heartbeat for 2 s"), (0, "lost the connection")]
)
def test_a_host_that_falls_silent_is_an_error(launch, deadline, message):
    def case(_):
        time.sleep(1)
        with pytest.raises(rf.ShutdownError, match=message):
            rf.barrier()

    with launch((1, 1), "-x", f"RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS={deadline}") as job:
        job.start(case)
        succeed(TESTHOSTS, "cut", "host2", **NAME)
        try:
            assert job.results() == [None, None]
        finally:
            succeed(TESTHOSTS, "mend", "host2", **NAME)
