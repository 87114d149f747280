"""What /proc, and a Unix socket, say of other processes on this host."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_PF_EXITING = 0x4
_SHELLS = {"ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "ksh93", "sh", "tcsh", "zsh"}


class Process(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int
    blocked: int  # These three have a bit for each signal.
    ignored: int
    caught: int
    wait_status: int | None  # Known from the moment that it starts to exit.


def read_text(path: str) -> str:
    """Empty if the file cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def process(pid: int) -> Process | None:
    if not (fields := read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()):
        return None
    parent, session, flags, blocked, ignored, caught, status = (
        int(fields[number - 3]) for number in (4, 6, 9, 32, 33, 34, 52)
    )
    wait_status = status if flags & _PF_EXITING else None
    return Process(pid, fields[0], parent, session, blocked, ignored, caught, wait_status)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children_by_parent() -> dict[int, list[Process]]:
    children: dict[int, list[Process]] = {}
    for each in filter(None, map(process, all_pids())):
        children.setdefault(each.parent, []).append(each)
    return children


def with_descendants(
    roots: Iterable[Process], children: Mapping[int, list[Process]]
) -> list[Process]:
    family = list(roots)
    for member in family:
        family += children.get(member.pid, [])
    return family


def descends_from(pid: int, ancestor: int) -> bool:
    while pid != ancestor and (found := process(pid)):
        pid = found.parent
    return pid == ancestor


def is_shell(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    except OSError:
        return False


def peer_of(link: socket.socket) -> tuple[int, int]:
    """The process at the other end of a Unix socket, and its user."""
    pid, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def is_same_user(link: socket.socket) -> bool:
    return peer_of(link)[1] == os.geteuid()


def listen_locally(name: str) -> socket.socket:
    """At an abstract Unix socket, which needs no file and goes with its process."""
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
