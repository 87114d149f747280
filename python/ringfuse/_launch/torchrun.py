"""The variables that `torchrun` gives its ranks, so that its scripts start here too."""

from __future__ import annotations

import os
import random
import socket
from collections.abc import Sequence

from .._base.environment import LAUNCHERS_MASTER
from .addresses import address_towards, addresses_of
from .hosts import Host

_PORTS = range(20000, 32768)  # Below those that the kernel gives to outgoing connections.


def _unused_port() -> int:
    """As far as this host can tell."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        break
    return port


def _address_of_first(hosts: Sequence[Host]) -> str:
    first, remote = hosts[0], [host for host in hosts if not host.is_local]
    if not first.is_local:
        return next(iter(addresses_of(first.name)), first.name.rpartition("@")[2])
    return (address_towards(remote[0].name) or socket.gethostname()) if remote else "127.0.0.1"


def choose_master(hosts: Sequence[Host]) -> dict[str, str]:
    """Where rank 0 would serve torch's store. The user's choice holds, but no enclosing job's."""
    given = {name: os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")}
    if os.environ.get(LAUNCHERS_MASTER) == ":".join(given.values()):
        given = dict.fromkeys(given, "")
    master = {
        "MASTER_ADDR": given["MASTER_ADDR"] or _address_of_first(hosts),
        "MASTER_PORT": given["MASTER_PORT"] or str(_unused_port()),
    }
    return {**master, LAUNCHERS_MASTER: "" if any(given.values()) else ":".join(master.values())}


def variables_of(rank: int, hosts: Sequence[Host]) -> dict[str, str]:
    host = next(host for host in hosts if rank in host.ranks)
    values = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), hosts[-1].ranks.stop),
        "LOCAL_RANK": rank - host.ranks.start,
        "LOCAL_WORLD_SIZE": len(host.ranks),
        "GROUP_RANK": hosts.index(host),
        "GROUP_WORLD_SIZE": len(hosts),
        "ROLE_NAME": "default",
    }
    return {name: str(value) for name, value in values.items()}
