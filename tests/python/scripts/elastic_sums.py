"""An elastic job that spends its time in collectives, and checks each result that it gets."""

import os
import secrets

import numpy as np

import ringfuse as rf
from elastic_events import is_told, note
from ringfuse import elastic

COUNTS = 1, 900, 40_000, 1_500_000  # Each takes another algorithm.
PATTERN = np.arange(max(COUNTS)) % 251


def advance(weights, step):
    """Order matters, so a step that is lost or repeated shows at the end."""
    return (weights * 31 + step) % 1_000_003


def check(what, got, wanted):
    if not np.array_equal(got, wanted):
        note("wrong", what=what)


def communicate(step, group):
    """Values depend on the group and the step, so stale bytes cannot pass."""
    rank, size = rf.rank(), rf.size()
    base = PATTERN[: COUNTS[step % len(COUNTS)]] + group + step
    total = size * base + sum(range(size))
    handle = rf.allreduce_async(base + rank, name="early", op=rf.Sum)
    check("allreduce", rf.allreduce(base + rank, op=rf.Sum), total)
    check("allreduce_async", rf.synchronize(handle), total)
    check("broadcast", rf.broadcast(base + rank, step % size), base + step % size)
    part = base[:50_000]
    floats = (part % 251 + rank).astype("f4")
    rough = rf.allreduce(floats, name="rough", compression=rf.Compression.int8)
    check("int8", abs(rough - floats + rank - (size - 1) / 2).max() < 2 * (251 + size) / 126, True)
    check("int8's bits", rough, rf.broadcast(rough, 0))
    check("allgather", rf.allgather(part + rank), np.concatenate([part + r for r in range(size)]))


@elastic.run
def train(state):
    group = rf.broadcast_object(secrets.randbits(40))
    held = {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}
    note("start", group=group, step=state.step, local_rank=rf.local_rank(), resets=resets, **held)
    while not is_told("finish"):
        state.step += 1  # Before anything can fail, so that only a restore makes it right.
        communicate(state.step, group)
        state.weights = advance(state.weights, state.step)
        state.commit()
        note("step", group=group, step=state.step)
    note("end", step=state.step, weights=state.weights.tolist())


def assert_sound(job, ends):
    """No wrong result, no committed step lost or made by two groups, and the right weights."""
    assert not job.events("wrong")
    first_steps = {event.group: event.step for event in job.events("start")}
    last_steps = {}
    for event in job.events("step"):
        last_steps[event.group] = max(event.step, last_steps.get(event.group, 0))
    committed = 0
    for group, first in first_steps.items():
        assert first >= committed, f"a group went on from step {first}, not {committed}"
        committed = last_steps.get(group, committed)
    weights = np.arange(8)
    for step in range(1, committed + 1):
        weights = advance(weights, step)
    assert ends
    assert [(end.step, end.weights) for end in ends] == [(committed, weights.tolist())] * ends[
        0
    ].size


if __name__ == "__main__":
    rf.init()
    resets = []
    state = elastic.ObjectState(step=0, weights=np.arange(8))
    state.register_reset_callbacks([lambda: resets.append(rf.size())])
    train(state)
