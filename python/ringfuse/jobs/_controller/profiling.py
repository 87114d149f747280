"""A job's part in the profiler: its checks, its manifest, and its rules' process."""

from __future__ import annotations

import contextlib
import os
import threading

from ..._base.optional import require
from ..._job_store.errors import BadRequest
from ..._job_store.records import Record
from ..._job_store.request import Request
from ..._storage.store import StoreError
from ...profiler._format import write_manifest
from ...profiler._record.launching import check
from ...profiler._rules import REPORT, make_rules
from .live_status import LiveStatus
from .log import Log
from .rule_processes import RuleProcesses


def check_profiling(request: Request) -> tuple[str, ...]:
    """Returns the warnings. A `BadRequest` says what is wrong with the config or a rule."""
    for index, (name, parameters) in enumerate(request.rules("Profiler").items()):
        try:
            make_rules(parameters)
            if "/" in name or name in (".", ".."):
                raise ValueError(f"{name} cannot name the folder for the rule's output")
        except ValueError as error:
            raise BadRequest(f"ProfilerRuleConfigurations[{index}]: {error}") from None
        for module in ("jinja2", "plotly") if parameters["rule_to_invoke"] == REPORT else ():
            require(module, REPORT)
    if not os.path.isabs(path := request.synced_folders()["profiler"].path):
        raise BadRequest(f"ProfilingParameters.LocalPath must be an absolute path, not {path}")
    try:
        return check(request.profiler_config)
    except ValueError as error:
        raise BadRequest(str(error)) from None


class Profiling:
    def __init__(self, record: Record, status: LiveStatus, log: Log) -> None:
        self._processes = RuleProcesses("Profiler", record, status, log)
        self._record = record
        self._uri: str | None = None
        self._lock = threading.Lock()
        self._has_process = False

    def begin(self) -> None:
        if self._uri is None:
            request = self._record.request()
            synced = request.synced_folders()
            debug = synced["debug"].uri if "debug" in synced else None
            with contextlib.suppress(StoreError, FileNotFoundError):  # The hosts warn of it.
                write_manifest(synced["profiler"].uri, dict.fromkeys(request.hosts, ()), debug)
            self._uri = synced["profiler"].uri
        self.start_rules()

    def start_rules(self) -> None:
        """One process runs them all, those that an update adds too."""
        with self._lock:
            rules = self._record.request().rules("Profiler")
            if self._uri and rules and not self._has_process:
                self._has_process = True
                task = {"job": str(self._record.folder), "rules": rules}
                self._processes.start(f"{__package__}.reporter", task)

    def conclude(self) -> None:
        self.start_rules()
        self._processes.conclude(self._uri, self._record.request().rules("Profiler"))
