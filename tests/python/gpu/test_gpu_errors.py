"""What a user is told when a GPU cannot be used."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import ringfuse as rf
from fake_gpu import Array
from gpu_support import gpu_job, needs_gpu, stall
from jobs import DIED, RINGFUSE, run, succeed
from ringfuse._cli.doctor.machine import has_nvidia_gpu


def test_a_gpu_that_cannot_be_used_fails_only_that_operation(pair):
    def check(rank):
        with pytest.raises(rf.RingfuseError, match=r"no GPU 99|driver|nvidia-smi|toolkit"):
            rf.allreduce_(Array(np.ones(3), gpu=99))
        with pytest.raises(rf.MismatchError, match="rank 0 has the CPU; rank 1 has a GPU"):
            rf.allreduce_(Array(np.ones(3), gpu=99) if rank else np.ones(3))
        assert rf.allreduce(1, op=rf.Sum) == 2

    pair.run(check)


def test_the_doctor_says_why_the_module_is_idle(tmp_path):
    def checks(*command, **options):
        report = succeed(*command, "doctor", "--json", OMPI_MCA_btl_tcp_if_include="lo", **options)
        return {check["name"]: check for check in json.loads(report)["checks"]}

    found = checks(RINGFUSE, CUDA_VISIBLE_DEVICES="", RINGFUSE_NCCL_LIBRARY="/no/libnccl.so")
    if rf.cuda_built():
        assert found["gpus"]["status"] == found["nccl"]["status"] == "absent"
        assert "/no/libnccl.so" in found["nccl"]["detail"]
    if not has_nvidia_gpu():
        assert not any(found.get(name, {}).get("fix") for name in ("cuda module", "gpus", "nccl"))
    elif rf.cuda_built():
        assert "driver" in found["gpus"]["fix"] or "CUDA_VISIBLE_DEVICES" in found["gpus"]["fix"]
        assert "pip install" in found["nccl"]["fix"]

    without = shutil.ignore_patterns("libringfuse_cuda*")
    shutil.copytree(Path(rf.__file__).parent, tmp_path / "ringfuse", ignore=without)
    module = checks(sys.executable, "-m", "ringfuse", cwd=tmp_path)["cuda module"]
    assert module["status"] == "absent"
    assert ("nvcc" in (module["fix"] or "")) == has_nvidia_gpu()
    bench = run(sys.executable, "-m", "ringfuse", "bench", "--device", "cuda", cwd=tmp_path)
    assert "Install the CUDA toolkit" in bench.stderr


def test_nccl_is_the_one_that_torch_has_loaded():
    major, minor, patch = torch.cuda.nccl.version()[:3] if torch.version.cuda else (0, 0, 0)
    assert rf.nccl_built() == (10_000 * major + 100 * minor + patch) * rf.cuda_built() or not major


def ones():
    return torch.ones(3, device="cuda")


@needs_gpu
def test_refusals_name_the_fix_and_leave_the_job_usable():
    def refused(call, message):
        with pytest.raises(rf.RingfuseError, match=message):
            call()

    def check(rank):
        if rank == 1:
            os.environ["RINGFUSE_NCCL_LIBRARY"] = "/no/libnccl.so"
        refused(lambda: rf.allreduce(ones()), "on rank 1, NCCL did not load.*pip install")
        os.environ.pop("RINGFUSE_NCCL_LIBRARY", None)

        host = os.environ.pop("NCCL_HOSTID", None)
        refused(lambda: rf.allreduce(ones().to("cuda:0")), "ranks 0-1 use the same GPU.*set_device")
        os.environ.update({} if host is None else {"NCCL_HOSTID": host})

        refused(lambda: rf.allreduce(ones().cpu() if rank else ones()), "CPU/GPU device selection")
        refused(lambda: rf.allgather(ones()[:1].expand(1 << 38)), "out of memory.*empty_cache")
        tensor = ones()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            refused(lambda: rf.allreduce_(tensor.add_(0)), "CUDA graph")
        assert rf.allreduce(ones(), op=rf.Sum).tolist() == [2, 2, 2]

    with gpu_job("aa") as job:
        job.run(check)


@needs_gpu
def test_a_death_ends_the_kernels_that_wait_for_that_rank():
    def check(rank):
        tensor = rf.allreduce(ones())
        torch.cuda.synchronize()
        if rank == 1:
            stall(20)
        rf.allreduce_(tensor)
        rf.barrier()
        if rank == 1:
            os._exit(9)
        torch.cuda.synchronize()
        with pytest.raises(rf.ShutdownError, match=r"rank 1 died|NCCL"):
            rf.allreduce_(tensor)

    with gpu_job("ab", status=9, launcher=[RINGFUSE, "run", "--gloo"]) as job:
        job.run(lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN))  # To outlive rank 1.
        assert job.run(check) == [None, DIED]


@needs_gpu
def test_a_death_ends_a_launch_that_is_connecting_to_that_rank():
    """NCCL connects two ranks at their first send, within the call that launches it."""

    def check(rank):
        alone, tensor = rf.add_process_set([1]), rf.allreduce(ones())
        if rank == 1:
            rf.allreduce_(tensor, process_set=alone)
        torch.cuda.synchronize()
        # Rank 1 stops launching at 128 transfers ahead of its GPU, but only after the agreement.
        if rank == 1:
            stall(20)
            threading.Timer(3, os._exit, [9]).start()
        for _ in range(128 * rank):
            rf.allreduce_(tensor, process_set=alone)
        with pytest.raises(rf.ShutdownError, match=r"rank 1 died|NCCL"):
            rf.alltoall(tensor, [1, 2])
        torch.cuda.synchronize()
        rf.shutdown()

    with gpu_job("ab", status=9, launcher=[RINGFUSE, "run", "--gloo"]) as job:
        job.run(lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN))
        assert job.run(check) == [None, DIED]


@needs_gpu
def test_a_kernel_that_outlasts_the_deadline_fails_the_job():
    def check(rank):
        tensor = rf.allreduce(ones())
        torch.cuda.synchronize()
        if rank == 1:
            stall(22)
        handle = rf.allreduce_async_(tensor, name="stuck")
        while not rf.poll(handle):
            time.sleep(0.01)
        with pytest.raises(rf.ShutdownError, match=r"allreduce.stuck has not finished on GPU"):
            rf.synchronize(handle)
        torch.cuda.synchronize()

    with gpu_job("ab", RINGFUSE_GPU_TIMEOUT_SECONDS="12") as job:
        job.run(check)
