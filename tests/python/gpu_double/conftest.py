import shutil
from pathlib import Path

import pytest

import ringfuse as rf
from jobs import ROOT, Job

DOUBLE = ROOT / "build/cuda/tests/cpp/libringfuse_cuda_double.so"


@pytest.fixture(scope="session")
def on_double(tmp_path_factory):
    """Starts a job whose CUDA module is the C++ tests' double."""
    assert DOUBLE.exists(), "run `make test-cuda-build` first"
    packages = tmp_path_factory.mktemp("packages")
    shutil.copytree(Path(rf.__file__).parent, packages / "ringfuse")
    shutil.copy(DOUBLE, packages / "ringfuse/lib/libringfuse_cuda.so")
    return lambda hosts, **options: Job(hosts, PYTHONPATH=str(packages), **options)
