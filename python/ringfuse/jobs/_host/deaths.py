"""Tells which of this process's descendants have ended badly, even if a wrapper has hidden it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
from typing import NamedTuple

from ..._base.procfs import all_pids, descends_from, is_shell, process

# struct pidfd_info, of which this reads the mask and the exit code.
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 0x8
# Pools and pipelines end their members with these.
_ROUTINE_SIGNALS = (signal.SIGTERM, signal.SIGPIPE)


class Death(NamedTuple):
    is_crash: bool
    # A rank's process, or one that a shell ran. A script knows what it does to its own children.
    is_script: bool


class Deaths:
    def __init__(self) -> None:
        self._known = {os.getpid()}
        self._watched: dict[int, tuple[int | None, bool]] = {}  # A pidfd, and `is_script`.

    def look(self) -> dict[int, Death]:
        """Those since the last look, by pid."""
        earlier, self._known = self._known, set(all_pids())
        for pid in self._known - earlier:
            if (found := process(pid)) and descends_from(found.parent, os.getpid()):
                pidfd = None
                with contextlib.suppress(AttributeError, OSError):  # Before Linux 5.3.
                    pidfd = os.pidfd_open(pid)
                self._watched[pid] = pidfd, found.parent == os.getpid() or is_shell(found.parent)
        deaths = {}
        for pid, (pidfd, is_script) in list(self._watched.items()):
            found = process(pid)
            status = _status_after_reaping(pidfd) if found is None else found.wait_status
            if status is None:
                continue
            if status:
                is_crash = os.WIFSIGNALED(status) and os.WTERMSIG(status) not in _ROUTINE_SIGNALS
                deaths[pid] = Death(is_crash, is_script)
            del self._watched[pid]
            if pidfd is not None:
                os.close(pidfd)
        return deaths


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
