"""`ringfuse doctor`: whether this machine or a cluster works, and how to mend it."""

from __future__ import annotations

import argparse
import json

from ..._core import __version__
from ..._launch import slurm
from ..._launch.hosts import parse_hosts, read_hostfile, whole_hosts
from ..._launch.plan import split_interfaces


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.description = "Checks this machine; or given hosts, or in a Slurm allocation, a cluster."
    given = parser.add_mutually_exclusive_group().add_argument
    given("-H", "--hosts", help="such as host1,host2; slots are ignored")
    given("--hostfile", metavar="FILE", help="a host on each line")
    add("-p", "--ssh-port", type=int, metavar="PORT", help="the port of ssh on the other hosts")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key for ssh")
    add("--network-interfaces", metavar="A,B", default="", help="the interfaces to measure")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_report)


def _hosts_in(options: argparse.Namespace) -> list[str]:
    if options.hostfile is not None:
        slots = read_hostfile(options.hostfile, bare_names=True)
    elif options.hosts is not None:
        slots = parse_hosts(options.hosts, bare_names=True)
    else:
        return list(nodes) if len(nodes := slurm.allocated_tasks()) > 1 else []
    if not (hosts := whole_hosts([(name, 1) for name, _ in slots])):
        raise ValueError("the list of hosts is empty")
    return [host.name for host in hosts]


def _report(options: argparse.Namespace) -> int:
    from . import cluster, machine  # Here, since `ringfuse run` needs only `build`.

    if hosts := _hosts_in(options):
        ssh = {"ssh_port": options.ssh_port, "ssh_identity_file": options.ssh_identity_file}
        interfaces = split_interfaces([options.network_interfaces])
        checks = cluster.examine(hosts, network_interfaces=interfaces, **ssh)
    else:
        checks = list(machine.examine())
    healthy = all(check.status != "failed" for check in checks)
    if options.json:
        entries = [check._asdict() for check in checks]
        print(json.dumps({"version": __version__, "ok": healthy, "checks": entries}, indent=2))
    else:
        for check in checks:
            print(f"{check.status:<8}{check.name:<15} {check.detail}")
            if check.fix:
                print(f"{'':<24}fix: {check.fix}")
    return 0 if healthy else 1
