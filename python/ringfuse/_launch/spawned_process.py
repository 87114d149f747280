"""A running mpirun, ssh or local agent."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable

from .._base.threads import in_thread
from .mpi_daemons import SHIELDED
from .spawn_commands import SpawnCommand

_SECONDS_BETWEEN_LOOKS = 0.2


class SpawnedProcess:
    def __init__(
        self,
        spawner: SpawnCommand,
        on_line: Callable[[bytes], None],
        on_exit: Callable[[int], None],
    ) -> None:
        """Both callbacks run on other threads."""
        self._ending_signal = spawner.ending_signal
        # mpirun reads a terminal only from its foreground, which a new session never is.
        is_relayed = spawner.reads_stdin and spawner.guard is not None and os.isatty(0)
        stdin = subprocess.PIPE if is_relayed else None
        # A scheduler may signal every process. mpirun would then end the job at once.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
        try:
            self._process = subprocess.Popen(
                spawner.command,
                env=spawner.environment,
                stdin=stdin if spawner.reads_stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C comes only to the launcher, which passes it on.
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if is_relayed:
            in_thread(self._relay_terminal)
        in_thread(self._follow, on_line, on_exit)

    def terminate(self) -> None:
        self._process.send_signal(self._ending_signal)

    def kill(self) -> None:
        self._process.kill()

    def _follow(self, on_line: Callable[[bytes], None], on_exit: Callable[[int], None]) -> None:
        def relay() -> None:
            assert self._process.stdout is not None
            with self._process.stdout as lines:
                for line in lines:
                    with contextlib.suppress(OSError):
                        on_line(line)

        relaying = in_thread(relay)
        status = self._process.wait()
        relaying.join(1)  # A shared ssh connection may keep the pipe open.
        on_exit(status)

    def _relay_terminal(self) -> None:
        """In the background a read would stop the launcher, so it waits."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while self._process.returncode is None:
                if not select.select([0], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                    continue
                if _in_background():
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                elif typed := os.read(0, select.PIPE_BUF):
                    os.write(pipe.fileno(), typed)
                else:
                    return


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:  # The terminal does not control this process.
        return False
