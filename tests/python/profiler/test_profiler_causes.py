"""Real runs with one planted cause each, which must be the first finding."""

import pytest

from jobs import needs_root, succeed
from namespaces import NAME, TESTHOSTS, stand_in_for_ssh
from profiler_support import PLANTED, findings, profile

CAUSES = {
    "rank": ("Straggler", 1, "the script's own code"),
    "loader": ("Dataloader", 1, "waits for data"),
    "link": ("CommunicationBound", None, "ringfuse run --compression int8"),
    "small": ("SmallCollectives", None, "grouped_allreduce"),
    "threads": ("CoreOversubscription", 1, "OMP_NUM_THREADS"),
    "start": ("MaxInitializationTime", 1, "more than on the others"),
}


@pytest.fixture(scope="module")
def slow_link(tmp_path_factory):
    """The options of `profile` for two hosts at 100 Mbit/s."""
    needs_root()
    on_path = stand_in_for_ssh(tmp_path_factory.mktemp("bin"))
    try:
        succeed(TESTHOSTS, "up", 2, "100mbit", **NAME)
        yield {
            "prefix": [TESTHOSTS, "host1"],
            "options": ["-H", "host1:1,host2:1"],
            **on_path,
            **NAME,
        }
    finally:
        succeed(TESTHOSTS, "down", **NAME)


def planted(request, run, framework, cause, steps):
    options = request.getfixturevalue("slow_link") if cause == "link" else {}
    steps = 14 if (framework, cause) == ("cnn", "link") else steps
    profile(run, *PLANTED, framework, cause, steps, TF_CPP_MIN_LOG_LEVEL="2", **options)
    return findings(run)


def assert_first(found, cause):
    rule, rank, words = CAUSES[cause]
    assert [(each["rule"], each["rank"]) for each in found[:1]] == [(rule, rank)], found
    assert words in found[0]["message"]


@pytest.mark.quick_only("rank")
@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_comes_first(request, tmp_path, cause):
    found = planted(request, tmp_path / "run", "cnn", cause, 50)
    # The linters may be running too, and the profiler is right to say so.
    assert_first([each for each in found if "Something else takes" not in each["message"]], cause)


@pytest.mark.full
@pytest.mark.alone
@pytest.mark.parametrize("cause", [*CAUSES, "none"])
@pytest.mark.parametrize(("framework", "runs"), [("torch", 5), ("keras", 1)])
def test_in_every_run_of_a_framework_and_a_healthy_one_has_none(
    request, tmp_path, framework, runs, cause
):
    for run in range(runs):
        # The threads' times need two seconds of steady steps between two flushes.
        crowded = 500 if framework == "keras" else 150
        steps = {"link": 30, "none": 300, "threads": crowded}.get(cause, 60)
        found = planted(request, tmp_path / str(run), framework, cause, steps)
        if cause == "none":
            assert found == []
        else:
            assert_first(found, cause)
