"""The `ringfuse` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import _core

_INTERRUPTED, _READER_GONE = 130, 141
# Each has a module here, which is imported only if it is the one asked for.
_COMMANDS = {
    "run": "start a command's ranks",
    "job": "run and manage training jobs",
    "debug": "say why a run is not learning",
    "report": "say why a run is slow",
    "inspect": "say why a job is stuck",
    "tensorboard": "watch a job in TensorBoard",
    "doctor": "check the installation",
    "cnn": "train the reference model",
    "bench": "time allreduce beside MPI's",
    "timeline": "summarise or recover a timeline",
}


def _print_cmake_dir(_: argparse.Namespace) -> int:
    print(Path(_core.__file__).parent / "lib" / "cmake" / "ringfuse")
    return 0


def _make_parser(asked_for: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ringfuse", description="Fast data-parallel training.")
    parser.add_argument("--version", action="version", version=f"ringfuse {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, meaning in _COMMANDS.items():
        command = commands.add_parser(name, help=meaning)
        if name == asked_for:
            importlib.import_module(f".{name}", __name__).configure(command)
    cmake_dir = commands.add_parser("cmake-dir", help="print ringfuse_DIR for find_package")
    cmake_dir.set_defaults(run=_print_cmake_dir)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["run"]:  # The rest is partly another program's, so not for this parser.
        from . import run

        return run.main(arguments[1:], "ringfuse run")
    options = _make_parser("".join(arguments[:1])).parse_args(arguments)
    try:
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As after `| head`. Python would flush, and complain, once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_GONE
    except (ImportError, OSError, ValueError, _core.RingfuseError) as error:
        sys.stderr.write(f"ringfuse {options.command}: {error}\n")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
