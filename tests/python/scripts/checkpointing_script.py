"""A job's script that checks what was restored, and then writes checkpoints until it is killed.

Its arguments name the way in which it writes them, and a journal outside the job.
"""

import os
import random
import shutil
import sys
import time
from pathlib import Path

SHARDS = 3
PIECES = 4


def content(step, shard):
    return f"{step:08}.{shard}|".encode() * 4000


def newest(files):
    """The step of the latest checkpoint among `files`, all of which must be whole."""
    steps = {}
    for name, data in files.items():
        step, shard = int(data[:8] or -1), int(name[-1])
        assert data == content(step, shard), f"{name} is torn"
        steps.setdefault(name[:-1], {})[shard] = step
    for stem, shards in steps.items():
        assert list(shards.values()) == [shards.get(0)] * SHARDS, f"{stem} is torn: {shards}"
    return max((shards[0] for shards in steps.values()), default=0)


def write(name, data):
    with open(name, "wb", buffering=0) as file:
        for start in range(0, len(data), len(data) // PIECES):
            file.write(data[start : start + len(data) // PIECES])
            time.sleep(0.03)


def in_place(step):
    for shard in range(SHARDS):
        write(f"shard-{shard}", content(step, shard))


def rename(step):
    for shard in range(SHARDS):
        write("draft", content(step, shard))
        os.replace("draft", f"shard-{shard}")


def keep_the_last_two(step):
    for shard in range(SHARDS):
        write(f"{step:08}-{shard}", content(step, shard))
    for name in sorted(os.listdir())[: -2 * SHARDS]:
        os.remove(name)


def folder_of_shards(step):
    for name in os.listdir():  # The old one first, as scripts do when the disk is small.
        shutil.rmtree(name)
    os.mkdir(str(step))
    for shard in range(SHARDS):
        write(f"{step}/shard-{shard}", content(step, shard))


WAYS = {way.__name__: way for way in (in_place, rename, keep_the_last_two, folder_of_shards)}

if __name__ == "__main__":
    options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
    os.chdir("/opt/ml/checkpoints")
    try:
        step = newest({str(p): p.read_bytes() for p in Path().rglob("*") if p.is_file()})
    except (AssertionError, ValueError) as error:
        step = repr(error)
    with open(options["--journal"], "a") as journal:
        print(os.getpid(), step, file=journal)
    while isinstance(step, int):
        WAYS[options["--way"]](step := step + 1)
        time.sleep(random.Random(step).uniform(1.2, 1.8))
