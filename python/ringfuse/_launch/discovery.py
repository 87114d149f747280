"""Asks the user's script which hosts an elastic job may use."""

from __future__ import annotations

import io
import os
import shlex
import subprocess

from .hosts import Host, read_host_lines, whole_hosts

_SECONDS_TO_ANSWER = 30


def discover(script: str, slots_per_host: int) -> list[Host]:
    """`script` is a file, or a command with its arguments. No shell reads it."""
    name = f"the host discovery script {script!r}"
    command = [script] if os.path.isfile(script) else shlex.split(script) or [""]
    if os.path.isfile(command[0]):
        command[0] = os.path.abspath(command[0])
    try:
        ended = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8-sig",
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except OSError as error:
        raise ValueError(f"cannot run {name}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ValueError(f"{name} did not end within {_SECONDS_TO_ANSWER} seconds") from None
    if ended.returncode:
        words = ended.stderr.strip()[-1000:]
        raise ValueError(f"{name} exited with status {ended.returncode}{words and ': '}{words}")
    slots = read_host_lines(io.StringIO(ended.stdout), f"the output of {name}", slots_per_host)
    return whole_hosts(list(dict.fromkeys(slots)))
