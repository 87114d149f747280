"""This host's network addresses, and those of others."""

from __future__ import annotations

import array
import contextlib
import fcntl
import os
import socket
import struct

from .._base.procfs import read_text

_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCGIFNETMASK = 0x8912, 0x8913, 0x891B
_IFF_UP, _IFF_LOOPBACK = 1, 8
_IFREQ = struct.Struct("16s4x4s16x")
_MOST_ADDRESSES = 4096
_LINK_LOCAL = "fe80:"


def _addresses() -> list[tuple[str, int, str]]:
    """Each with the length of its prefix, and its interface."""
    entries = array.array("B", bytes(_IFREQ.size * _MOST_ADDRESSES))
    found = []
    with socket.socket() as probe:
        request = struct.pack("iP", len(entries), entries.buffer_info()[0])
        length, _ = struct.unpack("iP", fcntl.ioctl(probe, _SIOCGIFCONF, request))
        for start in range(0, length, _IFREQ.size):
            name, address = _IFREQ.unpack(entry := entries[start : start + _IFREQ.size].tobytes())
            with contextlib.suppress(OSError):  # A container's may have gone meanwhile.
                _, mask = _IFREQ.unpack(fcntl.ioctl(probe, _SIOCGIFNETMASK, entry))
                bits = bin(int.from_bytes(mask, "big")).count("1")
                found.append(
                    (socket.inet_ntoa(address), bits, os.fsdecode(name.partition(b"\0")[0]))
                )
    for digits, _, prefix, _, _, label in map(
        str.split, read_text("/proc/net/if_inet6").splitlines()
    ):
        found.append(
            (socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits)), int(prefix, 16), label)
        )
    return found


def _is_external(name: str) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(os.fsencode(name), b""))
        return bool(struct.unpack_from("H", reply, 16)[0] & (_IFF_UP | _IFF_LOOPBACK) == _IFF_UP)
    return False


def external_addresses() -> list[tuple[str, str]]:
    """Those that another host might call, each as ADDRESS/PREFIX and with its interface."""
    return [
        (f"{address}/{bits}", name)
        for address, bits, name in _addresses()
        if not address.startswith(_LINK_LOCAL) and _is_external(name)
    ]


def interface_with(address: str) -> str:
    return next((name for own, _, name in _addresses() if own == address), "eth0")


def own_addresses() -> list[str]:
    """NCCL and MPI may call from any of them."""
    return [address for address, _, _ in _addresses()]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(name: str) -> str | None:
    """This host's address on the route to `name`. It sends nothing there."""
    for address in addresses_of(name):
        with (
            contextlib.suppress(OSError),
            socket.socket(family_of(address), socket.SOCK_DGRAM) as probe,
        ):
            probe.connect((address, 1))
            return str(probe.getsockname()[0])
    return None


def addresses_of(name: str) -> list[str]:
    """IPv4 first. None for a name that only ssh knows."""
    try:
        found = socket.getaddrinfo(name.rpartition("@")[2], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((str(address[0]) for *_, address in found), key=family_of)
