"""How the workers of an elastic job report to a test, and hear that they are to finish."""

import json
import os
import time
from pathlib import Path

import ringfuse as rf


def note(kind, **facts):
    """One write to a file that all share, so the lines are whole and in order."""
    place = {"pid": os.getpid(), "host": os.environ["HOROVOD_HOSTNAME"], "time": time.monotonic()}
    event = {"kind": kind, "rank": rf.rank(), "size": rf.size(), **place, **facts}
    with Path(os.environ["TEST_FOLDER"], "events").open("ab", buffering=0) as file:
        file.write(json.dumps(event).encode() + b"\n")


def is_told(word):
    """The same on all ranks."""
    told = Path(os.environ["TEST_FOLDER"], word).exists()
    return bool(rf.allreduce(int(told), name="told", op=rf.Max))
