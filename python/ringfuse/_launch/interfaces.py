"""Finds the interfaces that connect a job's hosts, for MPI and NCCL, which would try all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from ipaddress import ip_interface

# A host's addresses, each with its prefix and its interface; and the one by which it is reached.
Network = tuple[Sequence[tuple[str, str]], str]


def connecting_interfaces(networks: Sequence[Network]) -> list[list[str]]:
    """For each host, those on a subnet where every host has an address of its own.

    Where there is none, as between pods or racks, it is the one by which the host is reached.
    """
    hosts = [{ip_interface(address): name for address, name in each} for each, _ in networks]
    holders = Counter(address.ip for host in hosts for address in host)
    subnets = [{address.network for address in host if holders[address.ip] == 1} for host in hosts]
    common = sorted(set.intersection(*subnets), key=lambda subnet: (subnet.version, subnet))
    chosen = []
    for host, (_, reached_at) in zip(hosts, networks):
        names = [
            host[address] for subnet in common for address in host if address.network == subnet
        ]
        names = names or [host[address] for address in host if str(address.ip) == reached_at]
        chosen.append(list(dict.fromkeys(names)))
    return chosen


def has_others(network: Network, chosen: Sequence[str]) -> bool:
    return bool(chosen) and any(name not in chosen for _, name in network[0])


def variables_for(chosen: Sequence[str], with_open_mpi: bool) -> dict[str, str]:
    fastest = [name for name in chosen if name.startswith("ib")] or chosen  # As NCCL prefers.
    variables = {"NCCL_SOCKET_IFNAME": "=" + ",".join(fastest), "FI_TCP_IFACE": fastest[0]}
    return variables | ({"OMPI_MCA_btl_tcp_if_include": ",".join(chosen)} if with_open_mpi else {})
