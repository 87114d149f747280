"""Hosts as clusters have them: with container bridges, only IPv6, and an operator's settings."""

import json
import sys
from pathlib import Path

import pytest

from clusters import SUM, told
from job_support import MPI, Jobs, reporting, write_files
from jobs import MPIRUN, RINGFUSE, SCRIPTS, needs_root, run, succeed
from namespaces import NAME, TESTHOSTS, add_docker_bridge, configure, made_hosts, stand_in_for_ssh
from ringfuse._cli.doctor.cluster import find_odd_hosts
from ringfuse._launch.interfaces import connecting_interfaces

HOSTS = "host1", "host2"
ON_BOTH = RINGFUSE, "run", "-np", 2, "-H", "host1:1,host2:1"
CHOICES = "OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME"


@pytest.fixture
def ssh(tmp_path):
    needs_root()
    with made_hosts(4):
        yield {**NAME, **stand_in_for_ssh(tmp_path)}


@pytest.fixture
def docker(ssh):
    for host in HOSTS:
        add_docker_bridge(host)
    return ssh


@pytest.mark.parametrize(
    ("hosts", "chosen"),
    [
        (
            ["10.0.0.1/24 a, 172.17.0.1/16 docker0", "172.17.0.1/16 docker0, 10.0.0.2/24 b"],
            ["a", "b"],
        ),
        (["10.0.0.1/24 a, 10.1.0.1/16 ib0", "10.1.0.2/16 ib1, 10.0.0.2/24 a"], ["a ib0", "a ib1"]),
        (
            ["10.0.0.1/32 pod, 10.9.0.1/24 cni0", "10.0.7.2/32 pod, 10.9.1.1/24 cni0"],
            ["pod", "pod"],
        ),
        (["fd00::1/64 a, 172.17.0.1/16 docker0", "fd00::2/64 a"], ["a", "a"]),
    ],
)
def test_the_interfaces_that_connect_all_hosts_are_chosen(hosts, chosen):
    addresses = [[entry.split() for entry in host.split(", ")] for host in hosts]
    networks = [(each, each[0][0].partition("/")[0]) for each in addresses]
    assert list(map(" ".join, connecting_interfaces(networks))) == chosen


def test_a_bridge_with_one_address_on_every_host_is_kept_from_mpi_and_nccl(docker):
    printed = succeed(TESTHOSTS, "host1", *ON_BOTH, SUM, *CHOICES, **docker)
    assert told(printed) == [[host, "mpi", "eth0", "=eth0"] for host in HOSTS]


def test_a_sites_own_choice_of_interfaces_is_kept(docker, tmp_path):
    write_files(tmp_path, {".openmpi/mca-params.conf": "btl_tcp_if_exclude = lo,docker0\n"})
    own = {"HOME": str(tmp_path), "NCCL_SOCKET_IFNAME": "^docker"}
    printed = succeed(TESTHOSTS, "host1", *ON_BOTH, SUM, *CHOICES, **own, **docker)
    assert told(printed) == [[host, "mpi", None, "^docker"] for host in HOSTS]


@pytest.mark.full
def test_a_training_job_runs_beside_such_a_bridge(docker, tmp_path):
    write_files(tmp_path, {"hosts": "host1\nhost2\n"})
    jobs = Jobs(tmp_path, [TESTHOSTS, "host1"], ["--hostfile", tmp_path / "hosts"], **docker)
    script = reporting("import ringfuse as rf; rf.init(); report([rf.size(), rf.mpi_enabled()])")
    jobs.run(script, 2, distribution=MPI)
    assert jobs.reports() == [[2, True]] * 2


@pytest.mark.parametrize("count", [2, 3])
def test_collectives_are_right_where_tcp_takes_long_messages(ssh, count):
    hosts = [f"host{number + 1}" for number in range(count)]
    for host in hosts:  # Every kernel has Reno.
        configure(host, "ip route change 10.77.0.0/24 dev eth0 congctl reno")
    launch = RINGFUSE, "run", "--gloo", "-np", count, "-H", ",".join(f"{each}:1" for each in hosts)
    script = sys.executable, SCRIPTS / "large_transfers.py"
    assert succeed(TESTHOSTS, "host1", *launch, *script, **ssh).count("checked") == count


def test_a_bare_mpirun_that_cannot_connect_ends_and_says_why(ssh):
    for number, host in enumerate(HOSTS, 1):  # MPI's packets to these go nowhere.
        configure(
            host,
            "ip link add dead up type veth peer name end && ip link set end up",
            f"ip address add 10.9.0.{number}/24 dev dead",
            f"ip neighbour add 10.9.0.{3 - number} lladdr 02:00:00:00:00:01 dev dead",
        )
    options = "--mca btl_tcp_if_include dead --mca oob_tcp_if_include eth0 -H host1,host2"
    limit = "-x RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS=1"
    ended = run(TESTHOSTS, "host1", *MPIRUN, options, limit, SUM, **ssh)
    assert "MPI could not reach all ranks within 2 s" in ended.stderr


@pytest.fixture
def ipv6(ssh):
    for number, host in enumerate(HOSTS, 1):
        configure(
            host, "ip -4 address flush eth0", f"ip address add fd77::{number}/64 dev eth0 nodad"
        )
    names = "127.0.0.1 localhost\nfd77::1 host1\nfd77::2 host2\n"
    Path("/run", NAME["TESTHOSTS"], "hosts").write_text(names)


@pytest.mark.usefixtures("ipv6")
def test_a_training_job_on_hosts_with_only_ipv6(ssh, tmp_path):
    script = """
        import numpy, ringfuse as rf
        rf.init()
        print("got", rf.allreduce(numpy.ones(1), op=rf.Sum), rf.cross_size())
    """
    write_files(tmp_path, {"hosts": "host1\nhost2\n"})
    options = "--hostfile", tmp_path / "hosts"
    jobs = Jobs(tmp_path, [TESTHOSTS, "host1"], options, HOROVOD_CONTROLLER="gloo", **ssh)
    assert jobs.run(script, 2, distribution=MPI).count("got [2.] 2") == 2


@pytest.mark.usefixtures("ipv6")
@pytest.mark.parametrize("controller", ["gloo", "mpi"])
def test_hosts_with_only_ipv6(ssh, controller):
    bare = TESTHOSTS, "host1", *MPIRUN, "-H host1,host2 true"
    if controller == "mpi" and run(*bare, **ssh).returncode != 0:
        pytest.skip("this mpirun does not work by itself on hosts with only IPv6")
    printed = succeed(TESTHOSTS, "host1", *ON_BOTH, f"--{controller}", SUM, **ssh)
    assert told(printed) == [[host, controller.replace("gloo", "tcp")] for host in HOSTS]


def test_the_recipe_for_an_mpijob_runs_from_a_host_that_has_no_rank(ssh, tmp_path):
    hostfile = write_files(tmp_path, {"hosts": "host2 slots=2\nhost3 slots=2\n"}) / "hosts"
    operators = {
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_default_hostfile": str(hostfile),
        "OMPI_MCA_orte_set_default_slots": "2",
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
    }
    start = TESTHOSTS, "host1", RINGFUSE, "run", "-np", 4, "--hostfile", hostfile
    printed = succeed(*start, SUM, **operators, **ssh)
    assert told(printed) == [[f"host{number}", "mpi"] for number in "2233"]


def test_flags_win_over_an_operators_settings_and_the_rest_is_kept(ssh, tmp_path):
    operators = {
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10 -p 1",
        "OMPI_MCA_btl_tcp_if_exclude": "eth0",
        "NVIDIA_VISIBLE_DEVICES": "",
        "K_MPI_JOB_ROLE": "launcher",
    }
    flags = "-p 2222 --network-interface eth0"
    names = "NVIDIA_VISIBLE_DEVICES K_MPI_JOB_ROLE OMPI_MCA_pml"
    printed = succeed(TESTHOSTS, "host1", *ON_BOTH, flags, SUM, names, **operators, **ssh)
    assert told(printed) == [["host1", "mpi", "", "launcher", None], ["host2", "mpi", *[None] * 3]]
    assert (
        "-p 2222 -o ConnectionAttempts=10 -p 1 -o BatchMode" in (tmp_path / "ssh.log").read_text()
    )


@pytest.mark.full
def test_beyond_64_hosts_only_the_launcher_uses_ssh(tmp_path):
    needs_root()
    variables = {**NAME, **stand_in_for_ssh(tmp_path)}
    ssh = tmp_path / "ssh"
    ssh.write_text(ssh.read_text().replace("\n", '\n[ "$(hostname)" = host1 ] || exit 255\n', 1))
    hosts = [f"host{number}" for number in range(1, 68)]
    with made_hosts(len(hosts)):
        options = f"--mpi --start-timeout 100 -np 67 -H {':1,'.join(hosts)}:1"
        printed = succeed(TESTHOSTS, "host1", RINGFUSE, "run", options, "hostname", **variables)
    assert sorted(line.partition(":")[2] for line in printed.splitlines()) == sorted(hosts)


def checks_of(ssh, *arguments):
    ended = run(TESTHOSTS, "host1", RINGFUSE, "doctor", "--json", *arguments, **ssh)
    report = json.loads(ended.stdout)
    assert (ended.returncode == 0) == report["ok"]
    return report["checks"]


@pytest.mark.full
@pytest.mark.alone
def test_the_doctor_names_the_host_with_a_tenth_of_the_rate(ssh):
    for number in range(1, 5):
        rate = "40mbit" if number == 3 else "400mbit"
        configure(
            f"host{number}", f"tc qdisc add dev eth0 root tbf rate {rate} burst 64kb latency 50ms"
        )
    checks = checks_of(ssh, "-H", "host1,host2,host3,host4")
    [failed] = [check for check in checks if check["status"] != "ok"]
    assert failed["name"] == "link host3"
    assert failed["fix"].startswith("host3 sends at ")


def test_the_doctor_names_a_host_with_no_login_and_checks_the_rest(docker):
    checks = checks_of(docker, "-H", "host1:4,host9,host2")
    assert [(check["name"], check["status"]) for check in checks] == [
        ("login", "failed"),
        *((name, "ok") for name in ("login", "versions", "interfaces", "routes")),
        *((f"link {host}", "ok") for host in HOSTS),
    ]
    assert checks[0]["detail"].startswith("host9: ")
    assert checks[3]["detail"] == "eth0 on host1, host2"


@pytest.mark.parametrize(
    ("slow", "far", "odd"),
    [
        ("", "", {}),
        ("ab ba", "ab ba", {}),  # Each has a good link too.
        ("cb cd", "", {"c": "c sends at 10% of the others' rate"}),
        ("bc dc", "", {"c": "c receives at 10% of the others' rate"}),
        ("", "ab ba ad da", {"a": "a is far from the others"}),
    ],
)
def test_the_odd_host_is_the_one_with_no_good_link(slow, far, odd):
    links = {
        (a, b): (1e8 if a + b in slow else 1e9, 5e-3 if a + b in far else 1e-4)
        for a, b in ("ab", "ba", "bc", "cb", "cd", "dc", "da", "ad")
    }
    assert find_odd_hosts(links) == odd
