import os
import sys
import zlib

import pytest

from clusters import wheel_for
from job_support import Jobs
from jobs import MPIRUN, RINGFUSE, Job, needs_root, torchrun
from namespaces import NAME, TESTHOSTS, made_hosts

os.environ["RINGFUSE_FAILURE_RECORDS"] = "0"  # For the jobs that this process starts itself.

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


# The tests that use one of these go to one worker of pytest-xdist, which alone pays to start it.
# Any other goes with its module, for that one's fixtures.
SHARED = {
    **{name: name for name in ("tf_pair", "tf_trio", "tf_keras_pair", "keras_torch_pair")},
    **{name: name for name in ("job", "torch_pair", "torch_trio", "torchrun_pair", "wheel")},
    **{name: name for name in ("jax_trio", "keras_jax_pair")},
    "mpirun_trio": "torch_trio",
}
# `make test` runs each case on one of such a fixture's jobs, unless `quick_only` names the cases.
ALTERNATIVES = {
    "keras_job": ("tf_pair", "keras_torch_pair", "keras_jax_pair", "tf_keras_pair"),
    "keras_3_job": ("tf_pair", "keras_torch_pair", "keras_jax_pair"),
    "tf_keras_job": ("tf_pair", "tf_keras_pair"),  # Keras 3 on TensorFlow, and tf-keras.
    "torch_job": ("torch_pair", "torch_trio"),
}


def _is_alternate(name, parameters):
    for fixture in ALTERNATIVES.keys() & parameters.keys():
        job, jobs = parameters[fixture], ALTERNATIVES[fixture]
        return job != jobs[zlib.crc32(name.replace(job, "").encode()) % len(jobs)]
    return False


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """It sees all the cases of a test, whichever were asked for."""
    cases = yield
    if isinstance(cases, list) and cases and (only := cases[0].get_closest_marker("quick_only")):
        unknown = set(only.args) - {case.callspec.id for case in cases}
        assert not unknown, f"{cases[0].originalname} has no cases {unknown}"
        for case in cases:
            if case.callspec.id not in only.args:
                case.add_marker(pytest.mark.full)
    return cases


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        used = [n for n in (*parameters.values(), *item.fixturenames) if isinstance(n, str)]
        group = next((SHARED[name] for name in used if name in SHARED), item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))
        is_chosen_by_hand = item.get_closest_marker("full") or item.get_closest_marker("quick_only")
        if not is_chosen_by_hand and _is_alternate(item.name, parameters):
            item.add_marker(pytest.mark.full)
            item.add_marker(pytest.mark.alternate)


def _job(hosts, variables):
    with Job(hosts, **variables) as job:
        yield job
        assert job.close() == 0


@pytest.fixture(scope="session", params=LAYOUTS)
def job(request):
    """A running job of each layout in turn."""
    yield from _job(*LAYOUTS[request.param])


@pytest.fixture(scope="module")
def pair():
    yield from _job(*LAYOUTS["two ranks"])


def _torch_job(hosts):
    """Importing torch is slow, so all of its tests share these jobs."""
    from torch_support import DEVICE, set_torch_aside, start

    for job in _job(hosts, {"init": False, "RINGFUSE_TEST_DEVICE": DEVICE}):
        job.run(start)
        job.run(set_torch_aside)
        yield job


@pytest.fixture(scope="session")
def torch_pair():
    yield from _torch_job("aa")


@pytest.fixture(scope="session")
def torch_trio():
    yield from _torch_job("aaa")


@pytest.fixture(params=ALTERNATIVES["torch_job"])
def torch_job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def torchrun_pair():
    """Two hosts, with `torch.distributed` running on the ringfuse back end."""
    from torch_support import DEVICE, start_distributed

    options = {"init": False, "RINGFUSE_TEST_DEVICE": DEVICE, "GLOO_SOCKET_IFNAME": "lo"}
    for job in _job("ab", {**options, **torchrun()}):
        job.run(start_distributed)
        yield job


@pytest.fixture(scope="module")
def mpirun_trio(torch_trio):
    """`torch.distributed` beside `horovod.torch`."""
    import torch.distributed as dist

    torch_trio.run(lambda rank: dist.init_process_group("ringfuse"))
    yield torch_trio
    torch_trio.run(lambda rank: dist.destroy_process_group())


@pytest.fixture(params=["torchrun_pair", "mpirun_trio"])
def distributed_job(request):
    return request.getfixturevalue(request.param)


def _keras_job(hosts, **variables):
    """Importing TensorFlow is slow too. One thread runs its graphs, so that a blocked one hangs."""
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": ""}
    threads = {"TF_NUM_INTEROP_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
    yield from _job(hosts, {"KERAS_BACKEND": "tensorflow", **quiet, **threads, **variables})


@pytest.fixture(scope="session")
def tf_pair():
    yield from _keras_job("aa")


@pytest.fixture(scope="session")
def tf_trio():
    yield from _keras_job("aab")


@pytest.fixture(scope="session")
def tf_keras_pair():
    yield from _keras_job("aa", TF_USE_LEGACY_KERAS="1")


@pytest.fixture(scope="session")
def keras_torch_pair():
    yield from _keras_job("aa", KERAS_BACKEND="torch")


@pytest.fixture(scope="session")
def keras_jax_pair():
    yield from _keras_job("aa", KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")


@pytest.fixture(scope="session")
def jax_trio():
    platforms = "cuda,cpu" if os.environ.get("RINGFUSE_TEST_DEVICE") == "cuda" else "cpu"
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_SOCKET_IFNAME": "lo"}
    exact = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    for job in _job("aab", {"JAX_PLATFORMS": platforms, **sharing, **exact}):
        # On GPUs the ranks share the first, which NCCL lets them do if their hosts differ.
        job.run(lambda rank: os.environ.update(NCCL_HOSTID=str(rank), NCCL_IB_DISABLE="1"))
        yield job


@pytest.fixture(params=ALTERNATIVES["tf_keras_job"])
def tf_keras_job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=ALTERNATIVES["keras_3_job"])
def keras_3_job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=ALTERNATIVES["keras_job"])
def keras_job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def wheel():
    return wheel_for("{}.{}".format(*sys.version_info))


@pytest.fixture
def training_jobs(tmp_path, monkeypatch):
    jobs = Jobs(tmp_path, OMPI_MCA_btl_tcp_if_include="lo")
    for name, value in jobs.variables.items():  # For jobs that this process starts.
        monkeypatch.setenv(name, value)
    yield jobs
    jobs.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from s3_server import S3Server

    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture
def s3(s3_server, training_jobs, monkeypatch):
    training_jobs.variables.update(s3_server.settings)
    for name, value in s3_server.settings.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="module")
def launch():
    """Makes three test hosts, and gives a function that starts a `Job` on them."""
    needs_root()

    def start(ranks_on_hosts, *options, **variables):
        slots = ",".join(f"host{i + 1}:{ranks}" for i, ranks in enumerate(ranks_on_hosts))
        agent = ["--mca", "plm_rsh_agent", TESTHOSTS]
        launcher = [TESTHOSTS, "host1", *MPIRUN, *agent, "-H", slots, *options]
        return Job("a" * sum(ranks_on_hosts), launcher=launcher, **NAME, **variables)

    with made_hosts():
        yield start
