"""`ringfuse report`: runs the profiler's rules on a run, prints the verdict and writes the page."""

from __future__ import annotations

import argparse
import math
import os
import sys

from .._job_store.queries import synced_uri
from .._storage.runs import location
from .._storage.store import Store, is_local, join
from ..profiler._analysis import Analysis, ranked
from ..profiler._ranks import in_words
from ..profiler._report import NAME, render
from ..profiler._rules import REPORT, make_rules
from ..profiler._trace import merged_trace
from ._verdicts import add_arguments, chosen_rules, print_json, print_rest, say


def _span(text: str) -> tuple[float, float]:
    try:
        begin, end = map(float, text.split(":"))
        if begin < end:
            return begin, end
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"it must be seconds of the run such as 60:90, not {text}")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = f"Says why a run is slow, and writes {NAME}."
    add_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="for the page; by default in DIR, or else here")
    add("--trace", metavar="FILE", help="also write one Chrome trace of all hosts and ranks")
    add("--span", type=_span, metavar="FROM:TO", help="the seconds of the run that the trace has")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.span and not options.trace:
        raise ValueError("--span needs --trace FILE")
    if options.trace and os.path.abspath(options.trace) == os.path.abspath(options.output or NAME):
        raise ValueError("the page and the trace cannot both go to one file")
    uri = synced_uri(options.source, "profiler")
    chosen = chosen_rules(options.rule or [[REPORT]])
    rules = [rule for parameters in chosen.values() for rule in make_rules(parameters)]
    analysis = Analysis(uri, [rules])
    if (profile := analysis.profile).is_empty or math.isinf(profile.began):
        raise ValueError(f"{uri} holds no profile" + " yet" * bool(profile.manifest))
    rules = ranked(rules)
    if options.json:
        print_json(rule.verdict() for rule in rules)
        for gap in profile.gaps():
            print(f"Note: {gap}", file=sys.stderr)
    else:
        for rule in rules:
            if found := rule.finding:
                say(found.cause)
                cost = f", which costs about {in_words(found.seconds)}" if found.seconds else ""
                say(f"{found.evidence} {found.advice} ({rule.name}{cost})", "  ")
        print_rest([rule.verdict() for rule in rules], profile.gaps())

    is_folder = is_local(uri) and uri == os.path.abspath(options.source)
    page = location("--output", options.output or (join(uri, NAME) if is_folder else NAME))
    files = {
        page: [render(os.path.basename(uri) if is_folder else options.source, analysis, rules)]
    }
    if options.trace:
        files[location("--trace", options.trace)] = list(merged_trace(profile, options.span))
    for path, chunks in files.items():
        Store().write(path, chunks)
    print(f"\nWrote {' and '.join(files)}", file=sys.stderr if options.json else sys.stdout)
    return 0
