"""Runs a script as Python would, and tells the supervisor if it exits with an error.

The exit itself may never come: mpi4py first waits for the other ranks, in MPI_Finalize. Python has
no hook for `SystemExit`, and `python -m mpi4py` would abort, which cuts a stop's grace short.
It is run by its path, with a script or `-m MODULE`, and the arguments.
"""

from __future__ import annotations

import os
import runpy
import sys


def _run(words: list[str]) -> None:
    is_module = words[0] == "-m"
    sys.argv[:] = words[is_module:]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    if is_module:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")


def main() -> None:
    rank = os.getpid()
    try:
        _run(sys.argv[1:])
    except SystemExit as ending:
        code = ending.code
        status = code % 256 if isinstance(code, int) else int(code is not None)
        if status and os.getpid() == rank:  # A forked child's exit is the script's own affair.
            from ringfuse._launch.rank_client import report_failure

            report_failure("exit", status=status)
        raise


if __name__ == "__main__":
    main()
