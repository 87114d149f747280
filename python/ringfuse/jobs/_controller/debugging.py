"""A job's part in the debugger: its config, its rules' processes, and the end of its run."""

from __future__ import annotations

import contextlib

from ..._job_store.records import Record
from ..._storage.runs import refuse_if_finished
from ..._storage.store import StoreError
from .live_status import LiveStatus
from .log import Log
from .rule_processes import RuleProcesses


class Debugging:
    def __init__(self, record: Record, status: LiveStatus, log: Log) -> None:
        self._processes = RuleProcesses("Debug", record, status, log)
        self._request = record.request()
        self._uri = self._request.synced_folders()["debug"].uri
        self._has_begun = False

    def begin(self) -> None:
        """Built-in rules share a process. Each of the user's has its own, which it may crash."""
        if self._has_begun:
            return
        with contextlib.suppress(StoreError):  # The hosts warn of it, and training goes on.
            refuse_if_finished(self._uri)
        self._has_begun, rules = True, self._request.rules("Debug")
        custom = [{name: each} for name, each in rules.items() if "source_s3_uri" in each]
        built_in = {name: each for name, each in rules.items() if "source_s3_uri" not in each}
        for group in filter(None, (built_in, *custom)):
            task = {"run": self._uri, "rules": group, "folder": str(self._request.folder)}
            self._processes.start("ringfuse.debugger._evaluator", task)

    def conclude(self) -> None:
        self._processes.conclude(
            self._uri if self._has_begun else None, self._request.rules("Debug")
        )
