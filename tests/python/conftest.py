import pytest

from jobs import Job

LAYOUTS = {
    "one rank": ("a", {}),
    "two ranks": ("aa", {}),
    "three ranks": ("aaa", {}),
    "three hosts": ("abc", {}),
    "uneven hosts": ("aabbb", {}),
    "forced ring": ("aaa", {"RINGFUSE_ALGORITHM": "ring"}),
    "no fusion": ("aa", {"HOROVOD_FUSION_THRESHOLD": "0"}),
}


def _job(hosts, variables):
    with Job(hosts, **variables) as job:
        yield job
        assert job.close() == 0


@pytest.fixture(scope="module", params=LAYOUTS)
def job(request):
    """A running job of each layout in turn."""
    yield from _job(*LAYOUTS[request.param])


@pytest.fixture(scope="module")
def pair():
    yield from _job(*LAYOUTS["two ranks"])
