"""The processes that run a job's rules, and the verdicts that they report."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from ..._base.environment import DEBUG_VARIABLE
from ..._base.threads import in_thread
from ..._job_store.records import Record
from ..._storage.runs import mark_end
from .live_status import LiveStatus
from .log import Log

_SECONDS_TO_CONCLUDE = 300
_LONGEST_DETAILS = 1024


class RuleProcesses:
    def __init__(self, kind: str, record: Record, status: LiveStatus, log: Log) -> None:
        """`kind` is "Debug" or "Profiler"."""
        self._kind, self._record, self._status, self._log = kind, record, status, log
        self._statuses: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._evaluators: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []

    def start(self, module: str, task: dict[str, Any]) -> None:
        """`task["rules"]` has those that it is known to run."""
        own = {"TRAINING_JOB_NAME": self._record.folder.name, DEBUG_VARIABLE: ""}
        process = subprocess.Popen(
            [sys.executable, "-m", module],
            cwd="/",
            env={**os.environ, **own, "RINGFUSE_HOME": str(self._record.folder.parent.parent)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._evaluators.append((process, in_thread(self._listen, process, task)))

    def conclude(self, run: str | None, names: Iterable[str]) -> None:
        """Once the hosts have stored all of the run, if one began. The rules then see its end."""
        why = f"It was still running {_SECONDS_TO_CONCLUDE} s after training had ended"
        deadline = time.monotonic() + _SECONDS_TO_CONCLUDE
        try:
            if run:
                mark_end(run)
        except OSError as error:
            why, deadline = f"The run could not be stored: {error}", 0
        for _, reader in self._evaluators:
            reader.join(max(0, deadline - time.monotonic()))
        for name in names:
            self._settle(name, "Error", why if run else "No data: training never began")
        for process, _ in self._evaluators:
            process.kill()

    def _listen(self, process: subprocess.Popen[bytes], task: dict[str, Any]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(task).encode() + b"\n")
            process.stdin.flush()
        for verdict in map(json.loads, process.stdout):
            where = "" if verdict["step"] is None else f"At step {verdict['step']}: "
            self._settle(verdict["rule"], verdict["status"], where + verdict["message"])
        status = process.wait()
        for name in task["rules"]:
            self._settle(name, "Error", f"The rule's process ended with status {status}")

    def _settle(self, name: str, status: str, details: str) -> None:
        with self._lock:
            if name in self._statuses:
                return
            self._statuses[name] = {
                "RuleEvaluationStatus": status,
                **({"StatusDetails": details[:_LONGEST_DETAILS]} if details else {}),
                "LastModifiedTime": time.time(),
            }
            self._status.set(**{f"{self._kind}RuleVerdicts": dict(self._statuses)})
        self._log.say(f"Rule {name}: {status}. {details}".strip())
