"""A job's part in the debugger: its config, its rules' processes, and the end of its run."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from typing import Any

from .._launch.agent import in_thread
from .._storage.store import StoreError
from ..debugger import _config, _format
from ..debugger._evaluation import needs_of
from ._errors import BadRequest
from ._live_status import LiveStatus
from ._log import Log
from ._records import Record
from ._request import Request

_SECONDS_TO_CONCLUDE = 300
_LONGEST_DETAILS = 1024


def _rules_of(request: Request) -> dict[str, dict[str, str]]:
    """A rule with no `rule_to_invoke` is the built-in one of its own name."""
    return {
        (name := rule["RuleConfigurationName"]): {
            "rule_to_invoke": name,
            **rule.get("RuleParameters", {}),
        }
        for rule in request.body.get("DebugRuleConfigurations", [])
    }


def hook_variables(request: Request, folder: str) -> dict[str, str]:
    """They turn capture on. A `BadRequest` says what is wrong with the config or a rule."""
    needed: dict[str, Any] = {}
    for index, parameters in enumerate(_rules_of(request).values()):
        try:
            needed |= needs_of(parameters)
        except ValueError as error:
            raise BadRequest(f"DebugRuleConfigurations[{index}].RuleParameters: {error}") from None
    try:
        return {_config.VARIABLE: _config.for_runner(request.debug_config, folder, needed)}
    except ValueError as error:
        raise BadRequest(f"DebugHookConfig: {error}") from None


class Debugging:
    def __init__(self, record: Record, status: LiveStatus, log: Log) -> None:
        self._record, self._status, self._log = record, status, log
        self._request = record.request()
        self._uri = self._request.synced_folders()["debug"].uri
        self._statuses: dict[str, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._evaluators: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._has_begun = False

    def begin(self) -> None:
        """Built-in rules share a process. Each of the user's has its own, which it may crash."""
        if self._has_begun:
            return
        with contextlib.suppress(StoreError):  # The hosts warn of it, and training goes on.
            _format.refuse_if_finished(self._uri)
        self._has_begun, rules = True, _rules_of(self._request)
        custom = [{name: each} for name, each in rules.items() if "source_s3_uri" in each]
        built_in = {name: each for name, each in rules.items() if "source_s3_uri" not in each}
        for group in filter(None, (built_in, *custom)):
            self._start(group)

    def conclude(self) -> None:
        """Once the hosts have stored all. The rules then see the end, and give their verdicts."""
        why = f"It was still running {_SECONDS_TO_CONCLUDE} s after training had ended"
        deadline = time.monotonic() + _SECONDS_TO_CONCLUDE
        try:
            if self._has_begun:
                _format.mark_end(self._uri)
        except OSError as error:
            why, deadline = f"The run could not be stored: {error}", 0
        for _, reader in self._evaluators:
            reader.join(max(0, deadline - time.monotonic()))
        for name in _rules_of(self._request):
            self._settle(name, "Error", why if self._has_begun else "No data: training never began")
        for process, _ in self._evaluators:
            process.kill()

    def _start(self, rules: dict[str, dict[str, str]]) -> None:
        own = {"TRAINING_JOB_NAME": self._request.name, _config.VARIABLE: ""}
        process = subprocess.Popen(
            [sys.executable, "-m", "ringfuse.debugger._evaluator"],
            cwd="/",
            env={**os.environ, **own, "RINGFUSE_HOME": str(self._record.folder.parent.parent)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        task = {"run": self._uri, "rules": rules, "folder": str(self._request.folder)}
        self._evaluators.append((process, in_thread(self._listen, process, task)))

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
            self._status.set(DebugRuleVerdicts=dict(self._statuses))
        self._log.say(f"Rule {name}: {status}. {details}".strip())
