"""Kills, freezes and cuts off the ranks of an elastic job at random moments. It needs root."""

import argparse
import collections
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

import psutil

import elastic_sums
from elastic_support import ElasticJob
from job_support import eventually
from jobs import is_gone, succeed
from namespaces import NAME, TESTHOSTS, made_hosts, stand_in_for_ssh

HOSTS, LAUNCHERS_HOST, SIZE = ("host1", "host2"), "host3", 4
DEADLINE = 2
FLAGS = f"-np {SIZE} --min-np 1 -H host1:2,host2:2 --blacklist-cooldown-range 1 1"
KINDS = "kill", "freeze", "cut"


def processes_on(host):
    return list(map(int, succeed("ip", "netns", "pids", f"{NAME['TESTHOSTS']}-{host}").split()))


def workers_of(job):
    """With those that are still starting."""
    found = []
    for process in psutil.Process(job.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:] == [elastic_sums.__file__]:
                found.append(process)
    return found


def inject(job, kind, spared, victim, undoing):
    if kind == "cut":
        (host,) = set(HOSTS) - {spared.host}
        succeed(TESTHOSTS, "cut", host, **NAME)
        undoing.callback(succeed, TESTHOSTS, "mend", host, **NAME)
    elif kind == "kill":
        victim.kill()
    else:
        victim.suspend()
        undoing.enter_context(contextlib.suppress(psutil.NoSuchProcess))
        undoing.callback(victim.resume)


def episode(job, chance, kinds):
    """Later faults fall into the recovery from the first. One rank is spared, to keep the state."""
    ranks = job.next_step(SIZE)
    spared, injected, hit = chance.choice(ranks), [], set()
    with contextlib.ExitStack() as undoing:
        for kind in kinds:
            delay = chance.choice([0.003, 0.03, 0.3, DEADLINE + 1] if injected else [0.1])
            pick, workers = chance.random(), workers_of(job)
            time.sleep(chance.uniform(0, delay))
            victims = [each for each in workers if each.pid not in {spared.pid, *hit}]
            if not victims or (kind == "cut" and kind in injected):
                continue
            victim = victims[int(pick * len(victims))]
            with contextlib.suppress(psutil.NoSuchProcess):
                inject(job, kind, spared, victim, undoing)
                injected.append(kind)
                hit.add(victim.pid)
        last_fault = time.monotonic()
        # Some end before the deadline, some after it, and some just then.
        heals = set(injected) != {"kill"}
        time.sleep(heals * chance.uniform(0.3, 1.8) * DEADLINE)
    # The next episode must not spare a rank that is about to be dropped.
    time.sleep(heals * max(0, last_fault + DEADLINE + 0.5 - time.monotonic()))
    return injected


def assert_nothing_left(job):
    # A host that was cut off hears that it was dropped only when TCP next tries again.
    eventually(lambda: not any(map(processes_on, (*HOSTS, LAUNCHERS_HOST))))
    assert all(is_gone(event.pid) for event in job.events("start"))
    for host in *HOSTS, LAUNCHERS_HOST:
        # The kernel keeps closed TCP connections for a while.
        left = "ss -Hax; ss -Htl; ss -Ht state established; ls -A /dev/shm"
        assert not succeed(TESTHOSTS, host, left, **NAME), f"{host} still has sockets or segments"


def assert_resets_leak_nothing(job):
    """What a rank holds depends on its place, so a worker has few different counts, all small."""
    starts = job.events("start")
    for count in "fd", "task":
        fresh = max(getattr(event, count) for event in starts if not event.resets)
        most = max(getattr(event, count) for event in starts)
        assert most <= fresh + SIZE, f"a rank had {most} in /proc/self/{count}, a new one {fresh}"


def soak(folder, faults, seed, report=lambda _: None):
    chance, injected = random.Random(seed), collections.Counter()
    variables = {"RINGFUSE_HEARTBEAT_TIMEOUT_SECONDS": str(DEADLINE), **stand_in_for_ssh(folder)}
    on_host = {"start": [TESTHOSTS, LAUNCHERS_HOST, "exec"], **NAME, **variables}
    with made_hosts(), ElasticJob(folder, FLAGS, elastic_sums.__file__, **on_host) as job:
        while (left := faults - sum(injected.values())) > 0:
            first = min(KINDS, key=injected.__getitem__)
            kinds = [first, *chance.choices(KINDS, [4, 2, 1], k=chance.choice([0, 0, 1, 2]))]
            injected.update(done := episode(job, chance, kinds[:left]))
            report(f"{sum(injected.values())} of {faults}: {', '.join(done)}")
        job.next_step(SIZE)
        ends = job.finish()
        elastic_sums.assert_sound(job, ends)
        assert_resets_leak_nothing(job)
        assert_nothing_left(job)
        starts = job.events("start")
        groups, workers = ({getattr(e, key) for e in starts} for key in ("group", "pid"))
        report(
            f"{dict(injected)}: {len(groups)} groups, {len(workers)} workers, {ends[0].step} steps"
        )
    return injected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("the test hosts need root")
    directory = Path(tempfile.mkdtemp(prefix="ringfuse-soak-"))
    print(f"The job's output and events are in {directory}.")
    soak(directory, options.faults, options.seed, lambda line: print(line, flush=True))
    print("Every check held.")
