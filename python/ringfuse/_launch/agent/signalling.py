"""Finds the script among a rank's processes: below its wrappers, and above its workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._base import procfs
from ..._base.procfs import Process


class Recipients(NamedTuple):
    scripts: list[int]  # The topmost processes that handle the signal, shells aside.
    shells: list[int]  # Above them, with a trap for it.
    unprepared: list[int]  # Those whom it will end.
    ends_only_shells: bool  # Whether all of `unprepared` are shells.


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def find_recipients(
    leader: int, roots: list[Process], children: Mapping[int, list[Process]], number: int
) -> Recipients:
    """A script's siblings, such as `tee`, are left out. With no script, nobody is.

    `leader` is the rank's own process. The other `roots` are orphans.
    """
    bit = 1 << (number - 1)
    scripts: list[int] = []
    passed: list[tuple[Process, bool, bool]] = []  # Whether it is a shell, and is above a script.

    def visit(process: Process, depth: int) -> bool:
        is_shell = procfs.is_shell(process.pid)
        # Helpers such as multiprocessing's ignore signals, which does not make them the script.
        handled = process.caught | (process.blocked | process.ignored if depth == 0 else 0)
        if handled & bit and not is_shell:
            scripts.append(process.pid)
            return True
        below = depth if is_shell else depth + 1
        found = [visit(child, below) for child in children.get(process.pid, [])]
        passed.append((process, is_shell, any(found)))
        return any(found)

    for root in roots:
        visit(root, 0 if root.pid == leader else 1)
    passed.reverse()  # Parents before their children.
    reached = [(each, is_shell) for each, is_shell, is_above in passed if is_above or not scripts]
    return Recipients(
        scripts,
        [each.pid for each, _ in reached if each.caught & bit],
        [each.pid for each, _ in reached if not each.caught & bit],
        all(is_shell for _, is_shell in reached),
    )
