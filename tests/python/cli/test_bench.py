"""That the benchmark runs and reports; never how fast."""

import json
import runpy

import pytest

from jobs import RINGFUSE, ROOT, run, succeed


@pytest.mark.full
def test_the_json_report_covers_the_sweep_and_resnet():
    report = json.loads(succeed(RINGFUSE, "bench", "--json", "--max-bytes", "32", ranks=2))
    assert [row["size"] for row in report["allreduce"]] == [8, 16, 32]
    assert all(row["in_place"]["wrong"] == 0 for row in report["allreduce"])
    resnet = report["resnet50"]
    assert (resnet["tensors"], resnet["size"], resnet["wrong"]) == (161, 4 * 25_557_032, 0)


def test_the_table_has_nccl_tests_columns():
    arguments = ["--min-bytes", "1M", "--max-bytes", "1MiB", "--no-resnet"]
    *_, heading, _, row = succeed(RINGFUSE, "bench", *arguments, ranks=3).splitlines()
    columns = dict(zip(heading.split()[1:10], row.split()))
    assert " ".join(columns) == "size count type redop root time algbw busbw #wrong"
    assert (columns["size"], columns["count"], columns["#wrong"]) == ("1048576", "262144", "0")
    algbw = 1048576 / float(columns["time"]) / 1e3
    assert float(columns["busbw"]) == pytest.approx(algbw * 4 / 3, abs=0.01)


def test_one_rank_is_told_to_use_mpirun():
    assert "mpirun -np 2" in run(RINGFUSE, "bench").stderr


def test_a_target_is_judged_by_its_worst_median():
    targets = runpy.run_path(str(ROOT / "benchmarks" / "targets.py"))
    floor = targets["Target"]("title", 2, "job.*", "race", targets["over"]("peer"), (8, 16))
    speedups = {("job1", 8): [1, 3, 3], ("job2", 16): [2.5, 2.5, 9], ("job1", 32): [0.1]}
    records = [
        {"job": job, "race": "race", "bytes": size, "peer": 4 * speedup, "ringfuse": 4}
        for (job, size), runs in speedups.items()
        for speedup in runs
    ]
    without_peer = {"job": "job3", "race": "race", "bytes": 8, "ringfuse": 4}

    def judge(target, records):
        row = targets["judge"](target, records)
        return row["verdict"], row.get("worst")

    assert judge(floor, [*records, without_peer]) == ("holds", 2.5)
    assert judge(floor._replace(bound=2.6), records) == ("missed", 2.5)
    assert judge(floor._replace(bound=2.6, is_ceiling=True), records) == ("missed", 3)
    assert judge(floor, [without_peer]) == ("not measured", None)
