"""Asks the user's script which hosts an elastic job may use."""

from __future__ import annotations

import io
import os
import shlex
import signal
import subprocess

from .hosts import Host, read_host_lines, whole_hosts

_SECONDS_TO_ANSWER = 30


def discover(script: str, slots_per_host: int) -> list[Host]:
    """`script` is a file, or a command with its arguments. No shell reads it."""
    name = f"the host discovery script {script!r}"
    try:
        command = [script] if os.path.isfile(script) else shlex.split(script) or [""]
        if os.path.isfile(command[0]):
            command[0] = os.path.abspath(command[0])
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8-sig",
            errors="replace",
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot run {name}: {error}") from None
    with process:
        try:
            output, errors = process.communicate(timeout=_SECONDS_TO_ANSWER)
        except subprocess.TimeoutExpired:
            raise ValueError(f"{name} did not end within {_SECONDS_TO_ANSWER} seconds") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # With the `ssh` that it waits for.
    if process.returncode:
        words = errors.strip()[-1000:]
        raise ValueError(f"{name} exited with status {process.returncode}{words and ': '}{words}")
    slots = read_host_lines(io.StringIO(output), f"the output of {name}", slots_per_host)
    return whole_hosts(list(dict.fromkeys(slots)))
