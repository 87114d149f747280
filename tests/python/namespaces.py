"""Test hosts: the network namespaces of `tools/testhosts`."""

import contextlib
import os

from jobs import ROOT, succeed

TESTHOSTS = str(ROOT / "tools" / "testhosts")
NAME = {"TESTHOSTS": f"ringfuse{os.getpid()}"}

# Like ssh, it passes on neither the environment nor the directory.
SSH = f"""#!/bin/sh
echo "$*" >>"$0.log"
while case $1 in -[opi]) shift 2 ;; -*) shift ;; *) false ;; esac; do :; done
cd / && exec env -i PATH="$PATH" HOME="$HOME" TESTHOSTS={NAME["TESTHOSTS"]} '{TESTHOSTS}' "$@"
"""


@contextlib.contextmanager
def three_hosts():
    try:
        succeed(TESTHOSTS, "up", 3, **NAME)
        yield
    finally:
        succeed(TESTHOSTS, "down", **NAME)


def stand_in_for_ssh(folder):
    """Returns the variable with which a launcher finds it."""
    (folder / "ssh").write_text(SSH)
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}
