"""Messages, the collectives with a root, and `out`, with real processes."""

import json
import os
import signal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ringfuse as rf
from jobs import DIED, RINGFUSE, SPARING_SURVIVORS, Job, succeed


def rows_of(rank, count, dtype=np.float32):
    return (np.arange(2 * count).reshape(count, 2) % 97 + rank).astype(dtype)


def test_messages_of_every_size_go_round_a_ring(job):
    def case(rank):
        following, previous = (rank + 1) % rf.size(), (rank - 1) % rf.size()
        for count in 0, 1, 2048, 2049, 700_001:
            for dtype in np.float32, ml_dtypes.float8_e5m2:
                sent, wanted = (rows_of(each, count, dtype) for each in (rank, previous))
                handles = [rf.send_async(sent, following, 1), rf.send_async(sent[::-1], following)]
                turned = np.zeros_like(wanted)[::-1]
                assert rf.recv_(turned, previous) is turned
                got, sender = rf.recv(sent, None, tag=1)
                assert (sender, got.dtype, got.tobytes()) == (previous, dtype, wanted.tobytes())
                assert turned[::-1].tobytes() == wanted.tobytes()
                assert list(map(rf.synchronize, handles)) == [None, None]

    job.run(case)


def test_reduce_gather_and_scatter(job):
    def case(rank):
        ranks, root = range(rf.size()), rf.size() - 1
        for count in 3, 500_000:
            mine, total = rows_of(rank, count), sum(rows_of(each, count) for each in ranks)
            assert_array_equal(rf.reduce(mine, root, op=rf.Sum), total if rank == root else None)
            handle = rf.reduce_async_(mine, root, op=rf.Max)
            assert rf.synchronize(handle) is mine
            assert_array_equal(mine, rows_of(rank, count))  # The root's are the largest.
        uneven = [rows_of(each, each) for each in ranks]
        whole = rf.gather(uneven[rank], root)
        assert_array_equal(whole, np.concatenate(uneven) if rank == root else None)
        given = whole if rank == root else uneven[rank]
        assert_array_equal(rf.scatter(given, root, list(ranks)), uneven[rank])

    job.run(case)


def test_out_takes_the_result(job):
    def case(rank):
        size = rf.size()
        inputs = [rows_of(each, 2 * size) for each in range(size)]
        shares = [np.split(each, size)[rank] for each in inputs]
        for call, wanted in [
            (rf.allgather, np.concatenate(inputs)),
            (rf.alltoall, np.concatenate(shares)),
            (lambda x, out: rf.reducescatter(x, op=rf.Sum, out=out), sum(shares)),
            (lambda x, out: rf.synchronize(rf.scatter_async(x, 0, out=out)), shares[0]),
        ]:
            out = np.zeros_like(wanted)
            assert call(inputs[rank], out=out) is out
            assert_array_equal(out, wanted)

    job.run(case)


def test_bad_arguments_name_their_cause(pair):
    def case(rank):
        x = rows_of(rank, 4)
        for message, call in [
            ("invalid rank 2", lambda: rf.send(x, 2)),
            ("invalid rank -1", lambda: rf.recv(x, -1)),
            ("invalid tag -3", lambda: rf.send(x, 0, -3)),
            ("invalid root rank 5", lambda: rf.gather(x, 5)),
            (
                r"output is float32\[4, 2\], and not float32\[8, 2\]",
                lambda: rf.allgather(x, out=+x),
            ),
            ("the output overlaps the input", lambda: rf.alltoall(x, out=x)),
            ("the output must be dense", lambda: rf.alltoall(x, out=np.empty_like(x)[::-1])),
            (r"sent \[2, 2\] rows, but the output is for 3", lambda: rf.alltoall(x, out=+x[:3])),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        handle = rf.recv_async_(x, 1 - rank)
        with pytest.raises(ValueError, match=f"recv.from_{1 - rank}.tag_0 writes to"):
            rf.allreduce(x)
        rf.send(rows_of(7, 4), 1 - rank)
        assert_array_equal(rf.synchronize(handle), rows_of(7, 4))

    pair.run(case)


def test_records_that_differ_only_in_a_late_field_do_not_match(pair):
    def case(rank):
        def record(last):
            return np.ones(1, [("position_in_space", "f4"), ("velocity", last)])

        if rank == 0:
            return rf.send(record("i4"), 1), rf.send(record("i4"), 1)
        assert rf.recv(record("i4"), 0) == record("i4")
        with pytest.raises(rf.MismatchError, match="Mismatched elements"):
            rf.recv(record("f4"), 0)

    pair.run(case)


def test_the_timeline_has_each_message(pair, tmp_path):
    path = tmp_path / "timeline.json"

    def case(rank):
        rf.start_timeline(str(path))
        call = rf.recv_async_ if rank else rf.send_async
        for handle in [call(rows_of(0, count), 1 - rank, 4) for count in (1, 1, 10_000)]:
            rf.synchronize(handle)
        rf.stop_timeline()

    pair.run(case)
    events = [each for each in json.loads(path.read_text()) if each["name"] in ("SEND", "RECV")]
    found = [(e["pid"], e["args"]["name"], e["args"]["peer"], e["args"]["bytes"]) for e in events]
    assert sorted(found) == [
        (rank, name, 1 - rank, size)
        for rank, name in enumerate(["send.to_1.tag_4", "recv.from_0.tag_4"])
        for size in (8, 8, 80_000)
    ]
    succeed(RINGFUSE, "timeline", "summary", path)


@pytest.mark.quick_only("aaa")
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_a_dead_peer_fails_a_pending_recv_and_send(hosts):
    def wait(rank):
        with pytest.raises(rf.ShutdownError, match="rank 1 died"):
            (rf.send if rank else rf.recv_)(np.zeros(100_000), 1)

    with Job(hosts, launcher=SPARING_SURVIVORS) as job:
        job.run(lambda rank: rf.barrier())
        job.start(wait, [0, 2])
        os.kill(job.pids[1], signal.SIGKILL)
        assert job.results() == [None, DIED, None]
