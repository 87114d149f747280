"""`ringfuse cnn`: trains the reference model."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import ringfuse

_REDRAW_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Trains the reference CNN on Fashion-MNIST. Run it under mpirun."
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--data", type=Path, metavar="DIR", help="the four IDX files' directory")
    data.add_argument("--synthetic", action="store_true", help="train on generated images")
    parser.add_argument("--epochs", type=int, metavar="N", help="default: 4")
    parser.add_argument("--batch-size", type=int, metavar="N", help="over all ranks; default: 128")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    parser.add_argument("--timeline", metavar="FILE", help="write a Chrome trace")
    parser.add_argument("--tensorboard", metavar="DIR", help="write event files as it trains")
    parser.add_argument("--json", action="store_true", help="end with the results as JSON")
    parser.set_defaults(run=run)


def _writes_to_a_terminal() -> bool:
    """mpirun gives every rank a terminal, wherever its own output goes."""
    if "OMPI_COMM_WORLD_RANK" in os.environ and os.isatty(1):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{os.getppid()}/fd/1").startswith(("/dev/pts", "/dev/tty"))
    return os.isatty(1)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, float], None]]:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    # Redrawn from the loop itself: a refresh thread would compete with it.
    with Progress(
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        auto_refresh=False,
        console=Console(force_terminal=_writes_to_a_terminal()),
    ) as bar:
        task, losses, drawn = bar.add_task("", visible=False), [], 0.0

        def on_step(done: int, steps: int, loss: float) -> None:
            nonlocal drawn
            losses.append(loss)
            if done == steps or time.monotonic() - drawn > _REDRAW_SECONDS:
                text = f"steps, loss {sum(losses) / len(losses):.3f}"
                bar.update(
                    task, completed=done, total=steps, description=text, visible=True, refresh=True
                )
                losses.clear()
                drawn = time.monotonic()

        yield on_step


def run(options: argparse.Namespace) -> int:
    from ringfuse import cnn  # Loads oneDNN, which the other commands do without.

    ringfuse.init()
    leads = ringfuse.rank() == 0
    dataset = cnn.synthetic_dataset() if options.synthetic else cnn.load_fashion_mnist(options.data)
    if options.timeline is not None:
        ringfuse.start_timeline(options.timeline)
    given = {key: getattr(options, key) for key in ("epochs", "batch_size", "seed")}
    with _progress_bar() if leads else contextlib.nullcontext() as on_step:
        result = cnn.train(
            dataset,
            on_step=on_step,
            tensorboard=options.tensorboard,
            **{k: v for k, v in given.items() if v is not None},
        )
    ringfuse.stop_timeline()
    if not leads:
        return 0

    print(f"test accuracy  {result.accuracy:.2%}")
    print(f"images/s       {result.images_per_second:.0f}, on {ringfuse.size()} rank(s)")
    print(f"communicating  {result.communication_share:.1%} of the time")
    if options.timeline is not None:
        print(f"timeline       {options.timeline}; open it in Perfetto, or chrome://tracing")
    if options.json:
        report = {
            "accuracy": result.accuracy,
            "images_per_second": result.images_per_second,
            "communication_share": result.communication_share,
            "ranks": ringfuse.size(),
            "weights_sha256": result.model.weights_sha256(),
        }
        print(json.dumps(report))
    return 0
