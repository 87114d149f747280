"""Real elastic jobs, which a test watches through the events of `elastic_events.py`."""

import collections
import json
import subprocess
import sys
import time
from types import SimpleNamespace

from jobs import RINGFUSE, TIMEOUT, environment


class ElasticJob:
    """With `hosts` it has a discovery script, whose answer `offer` changes."""

    def __init__(self, folder, flags, *program, hosts=None, start=(), **variables):
        self.folder, self._log = folder, folder / "log"
        self._events, self._bytes_read = collections.defaultdict(list), 0
        (folder / "events").write_bytes(b"")
        command = [*start, RINGFUSE, "run", *flags.split()]
        if hosts is not None:
            self.offer(hosts)
            (folder / "discover").write_text('#!/bin/sh\ncat "$TEST_FOLDER/hosts"\n')
            (folder / "discover").chmod(0o755)
            command += ["--host-discovery-script", folder / "discover"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, [*command, sys.executable, *program])),
                env=environment(TEST_FOLDER=str(folder), **variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def offer(self, hosts):
        (self.folder / "next").write_text(hosts)
        (self.folder / "next").rename(self.folder / "hosts")

    def tell(self, word):
        (self.folder / word).touch()

    def output(self):
        return self._log.read_text()

    def events(self, kind):
        with (self.folder / "events").open("rb") as file:
            file.seek(self._bytes_read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._bytes_read += len(line) + 1
            event = SimpleNamespace(**json.loads(line))
            self._events[event.kind].append(event)
        return self._events[kind]

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while True:
            ended = self.process.poll() is not None
            if found := condition():
                return found
            assert not ended, f"the job has ended:\n{self.output()[-5000:]}"
            assert time.monotonic() < deadline, f"the job hangs:\n{self.output()[-5000:]}"
            time.sleep(0.01)

    def next_step(self, size, without=()):
        """By rank, the events of a step from now on that `size` workers have all finished."""
        seen, steps = len(self.events("step")), collections.defaultdict(dict)

        def find():
            nonlocal seen
            for event in self.events("step")[seen:]:
                seen += 1
                if event.size == size and event.pid not in without:
                    (ranks := steps[event.step])[event.rank] = event
                    if len(ranks) == size:
                        return [ranks[rank] for rank in range(size)]
            return None

        return self.until(find)

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def finish(self):
        """Returns the last events of the last group's ranks."""
        self.tell("finish")
        assert self.wait() == 0, self.output()[-5000:]
        return sorted(self.events("end"), key=lambda event: event.rank)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(TIMEOUT)
