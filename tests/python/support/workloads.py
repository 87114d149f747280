"""Starts scripts that were written for Gloo, each as its users would."""

import sys
from pathlib import Path

import torch

from jobs import RINGFUSE, SCRIPTS, run, unused_port

STACKS = "trainer", "accelerate", "lightning"
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "USE_TF": "0",
}


def torchrun(ranks):
    store = "--master-addr", "127.0.0.1", "--master-port", unused_port()
    return sys.executable, "-m", "torch.distributed.run", *store, "--nproc-per-node", ranks


def usual_launcher(name, ranks=2):
    if name == "lightning":  # It starts the other rank itself.
        return (sys.executable,)
    if name != "accelerate":
        return torchrun(ranks)
    # On CPUs `accelerate launch` starts several ranks through mpirun, or through torchrun's API.
    accelerate = Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu"
    return *accelerate, "--num_processes", ranks, "--main_process_port", unused_port()


def launch(launcher, folder, *names, **variables):
    """Returns what each workload has saved, and the job's standard error."""
    folder.mkdir(parents=True, exist_ok=True)
    script = SCRIPTS / ("stack_workloads.py" if names[0] in STACKS else "torch_workloads.py")
    is_plain = not variables.get("RINGFUSE_REPLACE") and RINGFUSE not in launcher
    for _ in range(3 if is_plain else 1):  # Gloo by itself now and then aborts as Python ends.
        finished = run(
            *launcher, script, folder, *names, cwd=folder, timeout=600, **OFFLINE, **variables
        )
        if "terminate called without an active exception" not in finished.stderr:
            break
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return {name: torch.load(folder / f"{name}.pt") for name in names}, finished.stderr
