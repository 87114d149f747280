"""`ringfuse timeline summary` and `ringfuse timeline merge`."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from .merge import merge
from .reader import Timeline, read_timeline
from .summary import RankSummary, Total, summarise

_MOST_ROWS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True)
    summary = commands.add_parser("summary", help="print where the time went")
    summary.add_argument("file", type=Path, metavar="FILE", help="a timeline")
    summary.set_defaults(run=run_summary)
    recover = commands.add_parser("merge", help="join a killed run's FILE.rankN parts into FILE")
    recover.add_argument("file", type=Path, metavar="FILE", help="rank 0's part")
    recover.add_argument("parts", type=Path, nargs="*", metavar="PART", help="parts from elsewhere")
    recover.set_defaults(run=run_merge)


def _printable(text: str) -> str:
    """Names are the program's own text, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _listed(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    more = f" and {len(texts) - _MOST_ROWS} more" if len(texts) > _MOST_ROWS else ""
    return ", ".join(texts[:_MOST_ROWS]) + more


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _share(time: float, duration: float) -> str:
    return f"{time / duration:.1%}" if duration else "-"


def _ranks_table(summaries: dict[int, RankSummary]) -> Table:
    table = _table("rank", "seconds", "transferring", "waiting for peers", "rounds")
    for rank, summary in summaries.items():
        transferring = sum(total.time for total in summary.transfers.values())
        table.add_row(
            str(rank),
            f"{summary.duration / 1e6:.3f}",
            _share(transferring, summary.duration),
            _share(summary.waiting.time, summary.duration),
            str(summary.waiting.count),
        )
    return table


def _totals_table(heading: str, by_rank: list[defaultdict[str, Total]], duration: float) -> Table:
    """The longest items, as means over the ranks; a count is over the ranks that have any."""
    by_name: defaultdict[str, list[Total]] = defaultdict(list)
    for totals in by_rank:
        for name, total in totals.items():
            by_name[name].append(total)
    rows = []
    for name, each in by_name.items():
        time, count = sum(t.time for t in each), sum(t.count for t in each)
        size, tensors = sum(t.bytes for t in each), sum(t.tensors for t in each)
        cells = {
            "count": f"{count / len(each):.0f}",
            "ms each": f"{time / count / 1e3:.3f}",
            "of the run": _share(time, duration),
            "MB each": f"{size / count / 1e6:.3f}" if size else "",
            "tensors each": f"{tensors / count:.1f}" if tensors else "",
        }
        rows.append((time, name, cells))
    rows = sorted(rows, key=lambda row: -row[0])[:_MOST_ROWS]
    columns = [key for key in rows[0][2] if any(cells[key] for _, _, cells in rows)]
    table = _table(heading, *columns)
    for _, name, cells in rows:
        table.add_row(_printable(name), *(cells[key] for key in columns))
    return table


def _remarks(timeline: Timeline, summaries: dict[int, RankSummary]) -> Iterator[str]:
    if timeline.missing_ranks or timeline.damaged:
        yield (
            f"Incomplete; missing ranks: {_listed(timeline.missing_ranks) or 'none'}. If the run "
            "is over, `ringfuse timeline merge` recovers it."
        )
    for rank, summary in summaries.items():
        if summary.cut:
            yield f"Rank {rank}'s trace was cut: {summary.cut}."
        if summary.unfinished:
            yield f"Rank {rank} never finished: {_listed(summary.unfinished)}."
        if summary.errors:
            yield f"Rank {rank} had {len(summary.errors)} error(s), first: {summary.errors[0]}"


def run_summary(options: argparse.Namespace) -> int:
    timeline = read_timeline(options.file)
    try:
        summaries = {r: summarise(events) for r, events in sorted(timeline.events_by_rank.items())}
    except (KeyError, TypeError) as error:
        raise ValueError(f"{options.file} has a malformed event: {error!r}") from None
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_ranks_table(summaries))
    duration = sum(summary.duration for summary in summaries.values())
    for heading, by_rank in (
        ("span", [summary.spans for summary in summaries.values()]),
        ("transfer", [summary.transfers for summary in summaries.values()]),
        ("operation", [summary.operations for summary in summaries.values()]),
    ):
        if any(by_rank):
            console.print("", _totals_table(heading, by_rank, duration))
    for remark in _remarks(timeline, summaries):
        print(_printable(remark))
    return 0


def run_merge(options: argparse.Namespace) -> int:
    merged = merge(options.file, options.parts)
    for reason in merged.skipped:
        print(f"Skipped: {reason}")
    timeline = merged.timeline
    print(f"{options.file} holds {len(timeline.events_by_rank)} of {timeline.ranks} ranks.")
    if timeline.missing_ranks:
        print(
            f"Missing ranks: {_listed(timeline.missing_ranks)}. Each wrote "
            f"{options.file.name}.rankN on its own host; copy those here and merge again."
        )
    return 0
