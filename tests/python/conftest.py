import pytest

from jobs import RINGFUSE, Job

LAYOUTS = {
    "one rank": ("a", {}),
    "two ranks": ("aa", {}),
    "three ranks": ("aaa", {}),
    "three hosts": ("abc", {}),
    "uneven hosts": ("aabbb", {}),
    "over TCP": ("abb", {"launcher": [RINGFUSE, "run", "--gloo"]}),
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


def _torch_job(hosts):
    """Importing torch is slow, so all of its tests share these jobs."""
    from torch_support import DEVICE, start

    for job in _job(hosts, {"init": False, "RINGFUSE_TEST_DEVICE": DEVICE}):
        job.run(start)
        yield job


@pytest.fixture(scope="session")
def torch_pair():
    yield from _torch_job("aa")


@pytest.fixture(scope="session")
def torch_trio():
    yield from _torch_job("aaa")


@pytest.fixture(params=["torch_pair", "torch_trio"])
def torch_job(request):
    return request.getfixturevalue(request.param)
