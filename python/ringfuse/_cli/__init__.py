"""The `ringfuse` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import _core
from . import bench, cnn, doctor, job, run, tensorboard, timeline

_INTERRUPTED = 130


def _print_cmake_dir(_: argparse.Namespace) -> int:
    print(Path(_core.__file__).parent / "lib" / "cmake" / "ringfuse")
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ringfuse", description="Fast data-parallel training.")
    parser.add_argument("--version", action="version", version=f"ringfuse {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="start a command's ranks")
    job.configure(commands.add_parser("job", help="run and manage training jobs"))
    tensorboard.configure(commands.add_parser("tensorboard", help="watch a job in TensorBoard"))
    doctor.configure(commands.add_parser("doctor", help="check the installation"))
    cnn.configure(commands.add_parser("cnn", help="train the reference model"))
    bench.configure(commands.add_parser("bench", help="time allreduce beside MPI's"))
    timeline.configure(commands.add_parser("timeline", help="summarise or recover a timeline"))
    cmake_dir = commands.add_parser("cmake-dir", help="print ringfuse_DIR for find_package")
    cmake_dir.set_defaults(run=_print_cmake_dir)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["run"]:  # The rest is partly another program's, so not for this parser.
        return run.main(arguments[1:], "ringfuse run")
    options = _make_parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except (ImportError, OSError, ValueError, _core.RingfuseError) as error:
        sys.stderr.write(f"ringfuse {options.command}: {error}\n")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
