"""`ringfuse debug`: runs the debugger's rules on a run, and prints what they find."""

from __future__ import annotations

import argparse

from .._job_store.queries import synced_uri
from .._rules.verdict import Verdict
from ..debugger._evaluation import evaluate, make_rule, survey
from ..debugger.trials import Trial
from ._verdicts import add_arguments, chosen_rules, print_json, print_rest, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Says why a run is not learning, by every rule that its data supports."
    add_arguments(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    parser.set_defaults(run=run)


def _print_finding(verdict: Verdict) -> None:
    rank = "" if verdict.rank is None else f", on rank {verdict.rank}"
    print(f"{verdict.rule}, at step {verdict.step}{rank}")
    say(verdict.message, "  ")


def _notes(trial: Trial) -> list[str]:
    notes = {note["note"]: None for w in trial._run.workers.values() for note in w.notes["note"]}
    if not trial._run.has_ended:
        notes["the run has not ended: it is still training, or was killed"] = None
    return [f"{note}." for note in notes]


def run(options: argparse.Namespace) -> int:
    trial = Trial(synced_uri(options.source, "debug"))
    chosen = chosen_rules(options.rule) if options.rule else survey()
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
        print_json(verdicts)
        return 0
    for verdict in verdicts:
        if verdict.status == "IssuesFound" and not options.follow:
            _print_finding(verdict)
    print_rest(verdicts, _notes(trial))
    return 0
