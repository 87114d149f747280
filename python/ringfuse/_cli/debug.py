"""`ringfuse debug`: runs the debugger's rules on a run, and prints what they find."""

from __future__ import annotations

import argparse
import json
import shutil
import textwrap

from ..debugger._evaluation import Parameters, Verdict, evaluate, make_rule, survey
from ..debugger.trials import Trial
from ..jobs._viewing import synced_uri


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Says why a run is not learning, by every rule that its data supports."
    add = parser.add_argument
    add("source", metavar="DIR|JOB", help="a folder, an s3:// URI or a job's name")
    add("-f", "--follow", action="store_true", help="go on until the run ends")
    add("--json", action="store_true", help="print a list with every rule's verdict")
    add(
        "--rule",
        action="append",
        nargs="+",
        metavar=("NAME", "KEY=VALUE"),
        help="run just this rule, with a job's RuleParameters; may be repeated",
    )
    parser.set_defaults(run=run)


def _chosen(given: list[list[str]]) -> dict[str, Parameters]:
    chosen: dict[str, Parameters] = {}
    for name, *pairs in given:
        if name in chosen:
            raise ValueError(f"--rule {name} is given twice")
        if wrong := [pair for pair in pairs if "=" not in pair]:
            raise ValueError(f"a parameter of {name} must be KEY=VALUE, not {wrong[0]}")
        chosen[name] = {**dict(pair.split("=", 1) for pair in pairs), "rule_to_invoke": name}
    return chosen


def _say(text: str, indent: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = textwrap.wrap(text, width - len(indent), break_long_words=False, break_on_hyphens=False)
    print(textwrap.indent("\n".join(lines), indent), flush=True)


def _print_finding(verdict: Verdict) -> None:
    rank = "" if verdict.rank is None else f", on rank {verdict.rank}"
    print(f"{verdict.rule}, at step {verdict.step}{rank}")
    _say(verdict.message, "  ")


def _print_rest(trial: Trial, verdicts: list[Verdict]) -> None:
    if all(verdict.status != "IssuesFound" for verdict in verdicts):
        print("No rule fired.")
    if clear := [verdict.rule for verdict in verdicts if verdict.status == "NoIssuesFound"]:
        print()
        _say(f"Clear: {', '.join(clear)}")
    if errors := [verdict for verdict in verdicts if verdict.status == "Error"]:
        print("\nCould not be judged:")
        for verdict in errors:
            _say(f"{verdict.rule}: {verdict.message}", "  ")
    notes = {note["note"]: None for w in trial._run.workers.values() for note in w.notes["note"]}
    if not trial._run.has_ended:
        notes["the run has not ended: it is still training, or was killed"] = None
    for note in notes:
        print()
        _say(f"Note: {note}.")


def run(options: argparse.Namespace) -> int:
    trial = Trial(synced_uri(options.source, "debug"))
    chosen = _chosen(options.rule) if options.rule else survey()
    try:
        rules = {name: make_rule(parameters, trial) for name, parameters in chosen.items()}
    except (TypeError, SyntaxError) as error:  # From a rule of the user's.
        raise ValueError(error) from None
    if not options.follow and not trial._refreshed().workers and not trial._run.has_ended:
        raise ValueError(f"{trial.path} holds no run of the debugger's")
    verdicts = []
    for verdict in evaluate(trial, rules, options.follow):
        verdicts.append(verdict)
        if verdict.status == "IssuesFound" and options.follow and not options.json:
            _print_finding(verdict)
    verdicts.sort(key=lambda each: (each.step is None, each.step or 0, each.rule))
    if options.json:
        print(json.dumps([verdict._asdict() for verdict in verdicts], indent=1))
        return 0
    for verdict in verdicts:
        if verdict.status == "IssuesFound" and not options.follow:
            _print_finding(verdict)
    _print_rest(trial, verdicts)
    return 0
