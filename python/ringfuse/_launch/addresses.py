"""This host's network addresses, and those of others."""

from __future__ import annotations

import array
import fcntl
import os
import socket
import struct

from .._base.procfs import read_text

_SIOCGIFCONF = 0x8912
_IFREQ_BYTES = 40
_MOST_ADDRESSES = 4096


def _ipv4_addresses() -> list[tuple[str, str]]:
    """Each with its interface."""
    entries = array.array("B", bytes(_IFREQ_BYTES * _MOST_ADDRESSES))
    with socket.socket() as probe:
        request = struct.pack("iP", len(entries), entries.buffer_info()[0])
        length, _ = struct.unpack("iP", fcntl.ioctl(probe, _SIOCGIFCONF, request))
    return [
        (socket.inet_ntoa(address), os.fsdecode(name.partition(b"\0")[0]))
        for name, address in struct.iter_unpack("16s4x4s16x", entries.tobytes()[:length])
    ]


def interface_with(address: str) -> str:
    return dict(_ipv4_addresses()).get(address, "eth0")


def own_addresses() -> list[str]:
    """NCCL and MPI may call from any of them."""
    ipv6 = [bytes.fromhex(line[:32]) for line in read_text("/proc/net/if_inet6").splitlines()]
    return [
        *(address for address, _ in _ipv4_addresses()),
        *(socket.inet_ntop(socket.AF_INET6, address) for address in ipv6),
    ]


def address_towards(name: str) -> str | None:
    """This host's address on the route to `name`. It sends nothing there."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((name.rpartition("@")[2], 1))
        except (OSError, UnicodeError):
            return None
        return str(probe.getsockname()[0])


def addresses_of(name: str) -> list[str]:
    """None for a name that only ssh knows."""
    try:
        found = socket.getaddrinfo(name.rpartition("@")[2], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in found]
