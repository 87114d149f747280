"""`horovodrun -H` between network namespaces, with a stand-in for ssh."""

import contextlib
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from jobs import ROOT, TIMEOUT, environment, run, succeed
from namespaces import NAME, TESTHOSTS, stand_in_for_ssh
from test_launcher import HOROVODRUN, both
from test_signals import SCRIPT

pytestmark = pytest.mark.usefixtures("launch")

TRAIN = """
import os, socket
import numpy as np
import ringfuse as rf

rf.init()
x, y = (np.load(name)[rf.rank() :: rf.size()] for name in ("x.npy", "y.npy"))
weights = np.zeros(x.shape[1])
for _ in range(20):
    weights -= float(os.environ["RATE"]) * rf.allreduce(x.T @ (x @ weights - y) / len(y))
np.save(f"weights{rf.rank()}", weights)
print(socket.gethostname(), rf.local_size(), rf.mpi_enabled())
"""


@pytest.fixture
def horovodrun(tmp_path):
    on_path = stand_in_for_ssh(tmp_path)

    def on_host1(*arguments, **variables):
        variables.update(NAME, **on_path)
        return run(TESTHOSTS, "host1", HOROVODRUN, *arguments, cwd=tmp_path, **variables)

    return on_host1


@pytest.mark.quick_only("host2-host1---mpi", "host3-host2---gloo")
@both
@pytest.mark.parametrize("hosts", [("host2", "host1"), ("host3", "host2")], ids="-".join)
def test_two_hosts_train_as_one_process_does(horovodrun, tmp_path, controller, hosts):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(16, 20_000)) / 100, random.normal(size=16)
    np.save(tmp_path / "x", x)
    np.save(tmp_path / "y", y)
    (tmp_path / "train.py").write_text(TRAIN)
    slots = ",".join(f"{host}:2" for host in hosts)
    options = [controller, "-np", 4, "-H", slots, "-p", 2222, "--network-interface", "eth0"]
    ended = horovodrun(*options, sys.executable, "train.py", RATE="0.5")
    assert ended.returncode == 0, ended.stderr

    expected = np.zeros(x.shape[1])
    for _ in range(20):
        expected -= 0.5 * x.T @ (x @ expected - y) / len(y)
    reports = [line.partition(":")[2].split() for line in sorted(ended.stdout.splitlines())]
    ssh_commands = (tmp_path / "ssh.log").read_text()
    assert "-p 2222" in ssh_commands
    for rank in range(4):
        assert reports[rank] == [hosts[rank // 2], "2", str(controller == "--mpi")]
        np.testing.assert_allclose(np.load(tmp_path / f"weights{rank}.npy"), expected, atol=1e-12)


@pytest.mark.full
@both
def test_two_hosts_train_the_example(horovodrun, controller):
    example = ROOT / "examples/fashion_mnist_horovod.py", "--epochs=1", "--limit=4000"
    options = controller, "-np", 4, "-H", "host1:2,host2:2"
    ended = horovodrun(*options, sys.executable, *example, "--batch-size=16")
    assert ended.returncode == 0, ended.stderr
    assert "epoch 1 on 4 ranks" in ended.stdout
    assert float(ended.stdout.split()[-1]) > 0.7


@both
def test_a_host_that_cannot_be_reached_ends_the_job(horovodrun, controller):
    ended = horovodrun(controller, "-np", 2, "-H", "host1:1,host9:1", "sleep", 600)
    assert ended.returncode != 0
    assert "host9" in ended.stderr.partition("horovodrun: ")[2]


@pytest.mark.quick_only("--mpi")
@both
def test_ranks_have_their_grace_when_every_process_on_every_host_is_signalled(tmp_path, controller):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = controller, "-np", "2", "-H", "host1:1,host2:1", "--stop-grace-seconds", "60"
    command = [TESTHOSTS, "host1", "exec", HOROVODRUN, *options, sys.executable, "train.py"]
    variables = environment(DELAY="4", **NAME, **stand_in_for_ssh(tmp_path))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, cwd=tmp_path, **pipes) as launcher:
        assert all("ready" in launcher.stdout.readline() for _ in range(2))
        for host in ("host2", "host1"):  # Only this module's processes run there.
            for pid in succeed("ip", "netns", "pids", f"{NAME['TESTHOSTS']}-{host}").split():
                with contextlib.suppress(psutil.NoSuchProcess):
                    # A shell there is the ssh session, which Open MPI 5 keeps open.
                    if (process := psutil.Process(int(pid))).name() != "sh":
                        process.send_signal(signal.SIGTERM)
        assert launcher.communicate(timeout=TIMEOUT)[0].count("saved after SIGTERM") == 2


def test_a_host_that_never_answers_is_named(horovodrun, tmp_path):
    (tmp_path / "ssh").write_text("#!/bin/sh\nexec sleep 600\n")
    ended = horovodrun("--gloo", "-np", 1, "-H", "host2:1", "--start-timeout", 1, "true")
    assert "the ranks on host2 did not start within 1 seconds" in ended.stderr
