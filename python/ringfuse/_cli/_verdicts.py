"""What `ringfuse debug` and `ringfuse report` share."""

from __future__ import annotations

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence

from .._base.documents import refuse_repeats
from .._rules.verdict import Parameters, Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DIR|JOB", help="a folder, an s3:// URI or a job's name")
    add("--json", action="store_true", help="print a list with every rule's verdict")
    add(
        "--rule",
        action="append",
        nargs="+",
        metavar=("NAME", "KEY=VALUE"),
        help="run just this rule, with a job's RuleParameters; may be repeated",
    )


def chosen_rules(given: list[list[str]]) -> dict[str, Parameters]:
    chosen: dict[str, Parameters] = {}
    for name, *pairs in given:
        if name in chosen:
            raise ValueError(f"--rule {name} is given twice")
        if wrong := [pair for pair in pairs if "=" not in pair]:
            raise ValueError(f"a parameter of {name} must be KEY=VALUE, not {wrong[0]}")
        refuse_repeats(pair.partition("=")[0] for pair in pairs)
        chosen[name] = {**dict(pair.split("=", 1) for pair in pairs), "rule_to_invoke": name}
    return chosen


def say(text: str, indent: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    lines = textwrap.wrap(text, width - len(indent), break_long_words=False, break_on_hyphens=False)
    print(textwrap.indent("\n".join(lines), indent), flush=True)


def print_json(verdicts: Iterable[Verdict]) -> None:
    print(json.dumps([verdict._asdict() for verdict in verdicts], indent=1))


def print_rest(verdicts: Sequence[Verdict], notes: Iterable[str]) -> None:
    """All but the findings."""
    if all(verdict.status != "IssuesFound" for verdict in verdicts):
        print("No rule fired.")
    if clear := [verdict.rule for verdict in verdicts if verdict.status == "NoIssuesFound"]:
        print()
        say(f"Clear: {', '.join(clear)}")
    if errors := [verdict for verdict in verdicts if verdict.status == "Error"]:
        print("\nCould not be judged:")
        for message in dict.fromkeys(verdict.message for verdict in errors):
            rules = ", ".join(verdict.rule for verdict in errors if verdict.message == message)
            say(f"{rules}: {message}", "  ")
    for note in notes:
        print()
        say(f"Note: {note}")
