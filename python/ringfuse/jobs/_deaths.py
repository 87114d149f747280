"""Tells which of this process's descendants have ended badly, even if a wrapper has hidden it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct

from .._procfs import all_pids, descends_from, process

# struct pidfd_info, of which this reads the mask and the exit code.
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 0x8
# Pools and pipelines end their members with these.
_ROUTINE_SIGNALS = (signal.SIGTERM, signal.SIGPIPE)


def is_crash(wait_status: int) -> bool:
    return os.WIFSIGNALED(wait_status) and os.WTERMSIG(wait_status) not in _ROUTINE_SIGNALS


class Deaths:
    def __init__(self) -> None:
        self._known = {os.getpid()}
        self._watched: dict[int, int | None] = {}  # A pidfd for each descendant.

    def look(self) -> dict[int, int]:
        """The wait statuses other than 0 since the last look, by pid."""
        earlier, self._known = self._known, set(all_pids())
        for pid in self._known - earlier:
            if descends_from(pid, os.getpid()):
                self._watched[pid] = None
                with contextlib.suppress(AttributeError, OSError):  # Before Linux 5.3.
                    self._watched[pid] = os.pidfd_open(pid)
        statuses = {}
        for pid, pidfd in list(self._watched.items()):
            found = process(pid)
            status = _status_after_reaping(pidfd) if found is None else found.wait_status
            if status is not None:
                statuses[pid] = status
                del self._watched[pid]
                if pidfd is not None:
                    os.close(pidfd)
        return {pid: status for pid, status in statuses.items() if status}


def _status_after_reaping(pidfd: int | None) -> int:
    """Linux keeps it from 6.15 on."""
    if pidfd is None:
        return 0
    try:
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return 0
    mask, status = _PIDFD_INFO.unpack(answer)
    return int(status) if mask & _PIDFD_INFO_EXIT else 0
