"""Protects mpirun and its daemons, which obey any caller and end the job at any signal.

The port guard admits only the job's hosts. A host may call from an address that its name does not
lead to, so it announces all of them, through its spawner's output, before its daemon runs.
"""

from __future__ import annotations

import os
import re
import signal
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import NoReturn

from .._base.port_guard import DAEMONS_VARIABLE, PEERS_VARIABLE, guard_variables
from .addresses import addresses_of, own_addresses

SHIELDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ANNOUNCEMENT = re.compile(rb"ringfuse-daemon ([0-9a-f.:,]+)")


class MpirunGuard:
    def __init__(self, environment: Mapping[str, str], remote_hosts: Sequence[str]) -> None:
        self._announced, path = tempfile.mkstemp()
        os.unlink(path)
        weakref.finalize(self, os.close, self._announced)
        peers = [address for name in remote_hosts for address in addresses_of(name)]
        own = own_addresses()  # Some builds have their own ranks call at any of them.
        announced = f"/proc/{os.getpid()}/fd/{self._announced}" if remote_hosts else ""
        self.variables = {
            **guard_variables(environment, [*peers, *own]),
            DAEMONS_VARIABLE: announced,
        }
        # From other hosts, only mpirun calls a daemon.
        self.daemon_peers = guard_variables(environment, own)[PEERS_VARIABLE]

    def take_announcement(self, line: bytes) -> bool:
        """Returns whether this line of mpirun's output was one."""
        if found := _ANNOUNCEMENT.search(line):
            os.write(self._announced, found[1] + b",")
        return found is not None


def run_daemon(peers: str, command: Sequence[str]) -> NoReturn:
    """A daemon that ended at a scheduler's signal would cut the ranks' grace period short."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which is inherited.
    own = own_addresses()
    print("ringfuse-daemon", ",".join(own), flush=True)
    guard = {**guard_variables(os.environ, [*peers.split(","), *own]), DAEMONS_VARIABLE: ""}
    os.execvpe(command[0], list(command), {**os.environ, **guard})
