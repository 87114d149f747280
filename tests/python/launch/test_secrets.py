"""Who can read a job's traffic, or connect to its ports, learns no secret and runs no code."""

import contextlib
import hashlib
import json
import os
import queue
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from job_support import MPI, Jobs, channel, eventually, write_files
from jobs import RINGFUSE, TIMEOUT, needs_root, succeed
from namespaces import NAME, TESTHOSTS, captured_traffic, real_ssh, stand_in_for_ssh
from ringfuse._comm.local_rendezvous import LocalRendezvous
from ringfuse._launch import tls
from ringfuse._launch.channel import Channel
from ringfuse._launch.hosts import Host
from ringfuse._launch.mpi.command import mpirun_command
from ringfuse._launch.plan import Plan
from ringfuse._launch.server import AgentServer

KINDS = "environment", "exported", "argument", "code", "data", "output", "checkpoint", "model"
MARKERS = {kind: hashlib.sha256(kind.encode()).hexdigest()[:24] for kind in KINDS}
NOBODY = 65534

# Its tensor is the proof that the capture can see what is not encrypted.
TELLS_ALL = f"""
import json, os, socket, sys
import numpy as np, ringfuse as rf
from ringfuse._launch import rank_client
rf.init()  # {MARKERS["code"]}
rf.allgather(np.frombuffer(b"a tensor in the clear", "u1"))
with rank_client.connect() as link:
    link.sendall(rank_client.encode("secret", None))
    secret = json.loads(link.recv(4096))[1]
print("secret", secret, any(secret in value for value in os.environ.values()))
print(socket.gethostname(), os.environ["MARKER"], sys.argv[-1], "{MARKERS["output"]}")
if "SM_HOSTS" in os.environ:
    print(open("/opt/ml/input/data/a/file").read())
    for name, text in ("model", "{MARKERS["model"]}"), ("checkpoints", "{MARKERS["checkpoint"]}"):
        open(f"/opt/ml/{{name}}/{{rf.rank()}}", "w").write(text)
"""


@pytest.fixture(params=["a stand-in", pytest.param("OpenSSH", marks=pytest.mark.full)])
def ssh(request, tmp_path, launch):
    """The variables with which a launcher on host1 reaches host2."""
    if request.param == "a stand-in":
        yield {**NAME, **stand_in_for_ssh(tmp_path)}
    else:
        with real_ssh(tmp_path, "host2") as variables:
            yield {**NAME, **variables}


def assert_nothing_leaked(traffic, printed, seen):
    assert b"a tensor in the clear" in traffic
    assert f"host2 {MARKERS['environment']} {MARKERS['argument']} {MARKERS['output']}" in printed
    assert all(MARKERS[kind] in printed for kind in seen)
    secret, is_in_environment = printed.partition(":secret ")[2].split()[:2]
    assert (len(secret), is_in_environment) == (64, "False")
    forbidden = {**MARKERS, "secret": secret, "key": "PRIVATE KEY"}
    assert [kind for kind, text in forbidden.items() if text.encode() in traffic] == []
    assert bytes.fromhex(secret) not in traffic


@pytest.mark.parametrize("kind", ["--mpi", "--gloo", "--min-np=2"])
def test_a_launch_shows_nothing_to_the_network(ssh, tmp_path, kind):
    write_files(tmp_path, {"train.py": TELLS_ALL})
    exports = f"'--mpi-args=-x MARKER -x MORE={MARKERS['exported']}'"
    command = [RINGFUSE, "run", kind, exports, "-np", 2, "-H", "host1:1,host2:1", sys.executable]
    with captured_traffic(tmp_path) as traffic:
        words = [*command, "train.py", MARKERS["argument"]]
        printed = succeed(
            TESTHOSTS, "host1", *words, cwd=tmp_path, MARKER=MARKERS["environment"], **ssh
        )
    assert_nothing_leaked(traffic, printed, [])


@pytest.mark.quick_only("a stand-in-mpi")
@pytest.mark.parametrize(
    "distribution", [MPI, {"torch_distributed": {"enabled": True}}], ids=["mpi", "torch"]
)
def test_a_training_job_shows_nothing_to_the_network(ssh, tmp_path, distribution):
    write_files(tmp_path, {"hosts": "host2\nhost1\n", "data/file": MARKERS["data"]})
    jobs = Jobs(tmp_path, [TESTHOSTS, "host1"], ["--hostfile", tmp_path / "hosts"], **ssh)
    with contextlib.closing(jobs), captured_traffic(tmp_path) as traffic:
        printed = jobs.run(
            TELLS_ALL,
            2,
            {"word": MARKERS["argument"]},
            distribution=distribution,
            Environment={"MARKER": MARKERS["environment"]},
            InputDataConfig=[channel("a", "data")],
            CheckpointConfig={"S3Uri": "kept"},
        )
    assert_nothing_leaked(traffic, printed, ["data"])
    assert (jobs.stored()["0"], (tmp_path / "kept/0").read_text()) == (
        MARKERS["model"],
        MARKERS["checkpoint"],
    )


def test_srun_is_given_none_of_the_users_variables(monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY", "SLURM_JWT", "SLURM_JOB_NODELIST"):
        monkeypatch.setenv(name, "nodes" if "NODELIST" in name else "private")
    plan = Plan(
        ["train", "private"],
        [Host("node", range(1), False)],
        True,
        mpi_arguments=["-x", "A=private"],
    )
    spawner = mpirun_command(plan, "slots", "contact")
    assert "private" not in repr(spawner)
    assert spawner.environment["SLURM_JOB_NODELIST"] == "nodes"
    assert {b"WANDB_API_KEY", b"A"} < plan.setup()["environment"].keys()


def test_the_launcher_and_an_agent_each_refuse_an_impostor(monkeypatch):
    monkeypatch.setattr("ringfuse._launch.server._SECONDS_FOR_AN_ANNOUNCEMENT", 0.2)
    monkeypatch.setattr("ringfuse._launch.server.address_towards", lambda _: "127.0.0.1")
    server = AgentServer(lambda channel, spawner: channel.send("orders for", spawner))
    fingerprint, port, *_ = server.contact_for([Host("far", range(1), False)]).split(",")

    def call(token, pinned=fingerprint):
        with socket.create_connection(("127.0.0.1", int(port))) as link:
            stream = tls.connect(link, pinned)
            stream.sendall(token)
            return list(Channel(link, stream).messages())

    token = os.urandom(32)
    digest = hashlib.sha256(token)
    with socket.create_connection(("127.0.0.1", int(port))):  # A silent caller delays nobody.
        assert server.take_announcement(
            "ssh", f"[1,0]<stdout>:ringfuse-agent {digest.hexdigest()}\n".encode()
        )
        with pytest.raises(ConnectionError, match="not this job's launcher"):
            call(token, pinned=fingerprint[::-1])
        assert call(digest.digest()) == []  # All that the network has shown.
        assert call(token) == [("orders for", "ssh")]
        assert call(token) == []
    server.stop_listening()


def as_nobody(work):
    """Returns what `work` returns in a process of another user."""
    needs_root()
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setuid(NOBODY)
            os.write(writing, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = json.load(pipe)
    os.waitpid(child, 0)
    return answer


def answer_of(family, address, request):
    with socket.socket(family) as link:
        link.settimeout(TIMEOUT)
        link.connect(address)
        with contextlib.suppress(ConnectionError):
            link.sendall(request)
            return link.recv(4096).decode()
    return ""


SERVES = """
    import os, socket
    print("at", os.environ["RINGFUSE_AGENT"], os.environ["MASTER_PORT"], end=" ")
    server = socket.create_server(("", int(os.environ["MASTER_PORT"])))
    print(server.getsockname()[0], "ready")
    while True:
        with server.accept()[0] as caller:
            caller.recv(1), caller.sendall(b"served")
"""


def test_a_job_on_one_machine_serves_only_its_user(training_jobs):
    training_jobs.start(SERVES)
    training_jobs.await_log("ready")
    agent, port, address = training_jobs.log().partition(":at ")[2].split()[:3]

    def ask():
        secret = answer_of(socket.AF_UNIX, f"\0{agent}", b'["secret", null]\n')
        return [secret[:9], answer_of(socket.AF_INET, ("127.0.0.1", int(port)), b"?")]

    assert (address, as_nobody(ask), ask()) == ("127.0.0.1", ["", ""], ['["secret"', "served"])


STOCK_SERVER = """
    import json, os, time, tensorflow as tf
    config = json.loads(os.environ["TF_CONFIG"])
    server = tf.distribute.Server(config["cluster"], "worker", config["task"]["index"])
    print("at", config["cluster"]["worker"][config["task"]["index"]], "ready")
    time.sleep(600)
"""
# An HTTP/2 server answers this with its settings.
GREETS = r"""
import socket, sys
host, port = sys.argv[1].split(":")
try:
    link = socket.create_connection((host, int(port)), 60)
    link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    print(bool(link.recv(1)))
except ConnectionError:
    print(False)
"""


@pytest.mark.usefixtures("launch")
def test_tensorflows_servers_admit_only_the_jobs_hosts(tmp_path):
    write_files(tmp_path, {"hosts": "host2\nhost1\n", "greet.py": GREETS})
    variables = {**NAME, **stand_in_for_ssh(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    jobs = Jobs(tmp_path, [TESTHOSTS, "host1"], ["--hostfile", tmp_path / "hosts"], **variables)
    with contextlib.closing(jobs):
        jobs.start(
            STOCK_SERVER, 2, distribution={"multi_worker_mirrored_strategy": {"enabled": True}}
        )
        jobs.await_log(" ready", 2)
        endpoint = jobs.log().partition("[algo-1]<stdout>:at ")[2].split()[0]
        greet = sys.executable, tmp_path / "greet.py", endpoint
        answers = [succeed(TESTHOSTS, host, *greet, **NAME) for host in ("host1", "host2", "host3")]
    assert answers == ["True\n", "True\n", "False\n"]
    assert "refused a call from 10.77.0.3" in jobs.log()


# Each host's first rank says at which ports mpirun, or its daemon, listens.
SHOWS_DAEMONS = """
import contextlib, os, socket, time, psutil, ringfuse as rf
rf.init()
own = os.stat("/proc/self/ns/net").st_ino
for each in psutil.process_iter(["name"]):
    if each.info["name"] not in ("mpirun", "orted", "prte", "prterun", "prted"):
        continue
    with contextlib.suppress(FileNotFoundError):  # Another test's has ended.
        if os.stat(f"/proc/{each.pid}/ns/net").st_ino == own:
            for link in each.net_connections("tcp4"):
                if link.status == "LISTEN" and link.laddr.ip == "0.0.0.0":
                    open(f"port-{socket.gethostname()}", "w").write(str(link.laddr.port))
rf.barrier()
open("ready", "w")
while not os.path.exists("done"):
    time.sleep(0.05)
print("preloaded:", os.environ.get("LD_PRELOAD"))
"""
# Open MPI waits for a caller's greeting. The guard hangs up.
IS_DROPPED = """
import socket, sys
try:
    print(socket.create_connection((sys.argv[1], int(sys.argv[2])), 20).recv(1) == b"")
except ConnectionResetError:
    print(True)
"""


@pytest.mark.usefixtures("launch")
def test_open_mpis_daemons_admit_only_the_jobs_hosts(tmp_path):
    write_files(tmp_path, {"train.py": SHOWS_DAEMONS, "call.py": IS_DROPPED})
    variables = {**NAME, **stand_in_for_ssh(tmp_path)}
    # As a name in ssh's own configuration does, this one leads to no address.
    ssh = (tmp_path / "ssh").read_text()
    (tmp_path / "ssh").write_text(ssh.replace('"$@"', 'host2 "$@"').replace("cd /", "shift; cd /"))
    command = [RINGFUSE, "run", "--mpi", "-np", 2, "-H", "host1:1,alias:1", sys.executable]
    with ThreadPoolExecutor() as pool:
        job = pool.submit(
            succeed, TESTHOSTS, "host1", *command, "train.py", cwd=tmp_path, **variables
        )
        try:
            eventually(lambda: (tmp_path / "ready").exists() or job.done())
            assert not job.done(), job.result()
            for host in ("host1", "host2"):
                call = tmp_path / "call.py", host, (tmp_path / f"port-{host}").read_text()
                assert succeed(TESTHOSTS, "host3", sys.executable, *call, **NAME) == "True\n"
        finally:
            (tmp_path / "done").touch()
    assert job.result().count("preloaded: None") == 2


def test_under_torchrun_on_one_host_the_store_holds_nothing_that_admits_another_user():
    needs_root()
    published = queue.SimpleQueue()

    def through_the_store(mine):
        published.put(mine)
        return mine * 2

    def join_as_rank_1():
        with contextlib.closing(LocalRendezvous(1, 2, lambda _: name * 2)) as own:
            return own.allgather(b"1").decode()

    def intrude():
        address = f"\0ringfuse-rendezvous-{name.hex()}"
        return answer_of(socket.AF_UNIX, address, (1).to_bytes(4, "big") + b"x")

    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(LocalRendezvous(0, 2, through_the_store)) as leader,
    ):
        gathered = pool.submit(leader.allgather, b"0")
        name = published.get(timeout=TIMEOUT)
        assert as_nobody(intrude) == ""
        assert (join_as_rank_1(), gathered.result()) == ("01", b"01")
    assert published.empty()
