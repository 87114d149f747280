"""The process that runs a job's profiler rules again and again, and keeps its report current."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._job_store.records import Record
from ..._job_store.request import Request
from ..._rules.task import take_task
from ..._rules.verdict import Verdict
from ..._storage.runs import END_MARKER
from ..._storage.store import Store, in_parallel, join
from ...profiler._analysis import Analysis, ranked
from ...profiler._report import NAME, as_notebook, render
from ...profiler._rules import REPORT, make_rules
from ...profiler._rules._rule import Rule

_SECONDS_BETWEEN_LOOKS = 0.5
_FIRST_PAUSE_SECONDS = 10
_LARGEST_SHARE = 0.02  # Of a core, which training may want.


def _store(request: Request, name: str, analysis: Analysis, rules: Sequence[Rule]) -> None:
    files = {
        f"profiler-reports/{rule.name}.json": json.dumps(rule.as_json()).encode() for rule in rules
    }
    if request.rules("Profiler")[name]["rule_to_invoke"] == REPORT:
        files[NAME] = render(request.name, analysis, rules)
        files[NAME.replace(".html", ".ipynb")] = as_notebook(request.name, rules)
    listed = request.body["ProfilerRuleConfigurations"]
    own = next(each for each in listed if each["RuleConfigurationName"] == name)
    root = own.get("S3OutputPath") or request.body["OutputDataConfig"]["S3OutputPath"]
    folder = join(root, request.name, "rule-output", name, "profiler-output")
    in_parallel(lambda file: Store().write(join(folder, file), [files[file]]), files)


def _verdict(name: str, rules: Sequence[Rule], has_steps: bool) -> Verdict:
    first, *rest = ranked(rules)
    if not rest:
        return first.verdict()._replace(rule=name)
    if causes := [f"{rule.name}: {rule.finding.cause}" for rule in (first, *rest) if rule.finding]:
        return Verdict(name, "IssuesFound", message=" ".join(causes))
    if all(rule.lack for rule in rules):
        return Verdict(name, "Error", message="No data: nothing has been recorded.")
    if not has_steps:
        return Verdict(name, "Error", message="No data: the job has finished no step.")
    return Verdict(name, "NoIssuesFound")


def _scan(request: Request, groups: dict[str, list[Rule]], is_last: bool) -> Iterator[Verdict]:
    analysis = Analysis(request.synced_folders()["profiler"].uri, list(groups.values()))
    profile = analysis.profile
    for name, rules in groups.items():
        _store(request, name, analysis, rules)
        # A verdict is final, and so waits for more than the first few steps.
        seen = profile.ended - (profile.loop_began or profile.began)
        is_sure = len(rules) == 1 and rules[0].finding and 1e6 * seen >= rules[0].scan_interval_us
        if is_last or is_sure:
            yield _verdict(name, rules, profile.loop_began is not None)


def _has_ended_within(run: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if Store().exists(join(run, END_MARKER)):
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def main() -> None:
    task, report = take_task()
    record, began, cost, is_last = Record(Path(task["job"])), time.monotonic(), 0.0, False
    while not is_last:
        request = record.request()
        rules = (rule for each in request.rules("Profiler").values() for rule in make_rules(each))
        longest = min(rule.scan_interval_us for rule in rules) / 1e6
        pause = min(longest, max(_FIRST_PAUSE_SECONDS, time.monotonic() - began))
        run = request.synced_folders()["profiler"].uri
        is_last = _has_ended_within(run, max(pause, cost / _LARGEST_SHARE))
        request, used = record.request(), time.process_time()
        groups = {name: make_rules(each) for name, each in request.rules("Profiler").items()}
        try:
            for verdict in _scan(request, groups, is_last):
                report(verdict)
        except (OSError, ValueError) as error:  # The store may come back.
            for name in groups if is_last else ():
                report(Verdict(name, "Error", message=f"The rule failed: {error}"))
        cost = time.process_time() - used
    os._exit(0)


if __name__ == "__main__":
    main()
