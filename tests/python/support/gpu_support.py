"""Jobs on real GPUs."""

import contextlib

import pytest
import torch

import ringfuse as rf
from jobs import Job
from torch_support import choose_gpu

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@contextlib.contextmanager
def gpu_job(hosts, status=0, **options):
    with Job(hosts, **options) as job:
        job.run(lambda rank: choose_gpu(rank, rf.size()))
        yield job
        assert (job.close() == 0) == (status == 0)


def stall(seconds):
    """Keeps the current stream busy for about that long."""
    torch.cuda._sleep(int(seconds * 1.5e9))
