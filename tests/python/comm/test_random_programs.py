"""Seeded programs on several threads and overlapping sets, with odd strides, overlapping memory and
one rank's bad arguments. Every rank plays all ranks' parts in NumPy, to know what must happen."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ringfuse as rf
from jobs import Job

RANKS, BURSTS = 3, 40
SETS = [0, 1, 2], [0, 1], [1, 2], [0, 2]
OPS = {rf.Sum: np.sum, rf.Min: np.min, rf.Max: np.max}
KINDS = "allreduce", "allreduce_", "grouped_allreduce_", "broadcast_", "allgather", "reducescatter"
MISTAKES = "dtype", "not an array", "read-only", "op", "keyword"


class Call(NamedTuple):
    kind: str
    members: list
    name: object
    op: int
    root: int
    views: dict  # By rank: the offset, shape and strides of each tensor, in elements.
    mistake: tuple  # Its rank and its kind.

    @property
    def writes(self):
        return self.kind.endswith("_")


def draw_view(draw, shape, arena_size):
    """Mostly a slice of some array, and now and then any strides at all."""
    strides, step = [], draw.choice([1, 1, 2, 3])
    for extent in shape:
        strides.append(step * draw.choice([1, 1, -1]))
        step = step * extent + draw.choice([0, 0, 1])
    if draw.random() < 0.06:
        strides = [draw.randint(0, 4) for _ in shape]
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, shape)]
    low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return draw.randint(-low, arena_size - 1 - high), shape, strides


def draw_burst(draw, thread):
    """Calls that are pending together. A thread's unnamed ones have a process set to themselves."""
    rows = draw.choice([3, 3, 3, 3000])
    arena_size, calls = draw.choice([30, 300]) * rows, []
    for number in range(draw.randint(1, 4)):
        is_named, kind = draw.random() < 0.6, draw.choice(KINDS)
        members = draw.choice(SETS) if is_named else SETS[thread]
        shapes = [(rows, draw.randint(1, 4)) for _ in range(1 + kind.startswith("grouped"))]
        views = {rank: [draw_view(draw, each, arena_size) for each in shapes] for rank in members}
        mistake = (draw.choice(members), draw.choice(MISTAKES)) if draw.random() < 0.15 else ()
        name = f"{thread}.{number}" if is_named else None
        op, root = draw.choice(list(OPS)), draw.choice(members)
        calls.append(Call(kind, members, name, op, root, views, mistake))
    arenas = np.random.default_rng(draw.getrandbits(32)).integers(-99, 99, (RANKS, arena_size))
    return calls, list(arenas.astype(draw.choice(["f4", "f8", "i8"])))


def tensors_of(call, rank, arena):
    return [
        as_strided(arena[offset:], shape, [stride * arena.itemsize for stride in strides])
        for offset, shape, strides in call.views[rank]
    ]


def is_mistaken(call, rank):
    return call.mistake[:1] == (rank,) and (call.writes or call.mistake[1] != "read-only")


def refused_by(rank, calls, arena_size):
    """The indices of the calls that this rank must refuse."""
    refused, pending = set(), []
    for index, call in enumerate(calls):
        if rank not in call.members:
            continue
        places = [each.ravel() for each in tensors_of(call, rank, np.arange(arena_size))]
        own = np.concatenate(places)
        clashes = (call.writes and len(np.unique(own)) < len(own)) or any(
            (call.writes or wrote) and np.isin(own, theirs).any() for theirs, wrote in pending
        )
        if clashes or is_mistaken(call, rank):
            refused.add(index)
        else:
            pending.append((own, call.writes))
    return refused


def expected_of(call, rank, arenas):
    tensors = zip(*(tensors_of(call, member, arenas[member]) for member in call.members))
    for of_ranks in tensors:
        if call.kind == "broadcast_":
            yield of_ranks[call.members.index(call.root)]
        elif call.kind == "allgather":
            yield np.concatenate(of_ranks)
        elif call.kind == "reducescatter":
            whole = OPS[call.op](of_ranks, axis=0)
            yield np.array_split(whole, len(call.members))[call.members.index(rank)]
        else:
            yield OPS[call.op](of_ranks, axis=0)


def submit(call, rank, arena, process_set, blocking):
    tensors = tensors_of(call, rank, arena)
    options = {"name": call.name, "process_set": process_set}
    if "reduce" in call.kind:
        options["op"] = call.op
    if call.kind == "broadcast_":
        options["root_rank"] = call.root
    mistake = call.mistake[1] if is_mistaken(call, rank) else None
    if mistake in ("dtype", "not an array"):
        tensors[-1] = tensors[-1].astype(object) if mistake == "dtype" else None
    elif mistake == "read-only":
        tensors[-1].flags.writeable = False
    elif mistake:
        options[mistake] = 9
    function = call.kind if blocking else call.kind.rstrip("_") + "_async" + "_" * call.writes
    return getattr(rf, function)(tensors if "grouped" in call.kind else tensors[0], **options)


def outcome_of(function, *arguments):
    try:
        return function(*arguments)
    except (TypeError, ValueError, rf.MismatchError) as error:
        return error


def run_thread(rank, sets, seed, thread):
    """Returns how many calls gave a result, and how many an error."""
    draw, counts = random.Random(f"{seed} {thread}"), [0, 0]
    for burst in range(BURSTS):
        calls, arenas = draw_burst(draw, thread)
        refusals = [refused_by(each, calls, len(arenas[0])) for each in range(RANKS)]
        arena, after = arenas[rank].copy(), arenas[rank].copy()
        own = [(index, call) for index, call in enumerate(calls) if rank in call.members]
        last = len(calls) - 1 if burst % 2 else None  # It blocks while the others are pending.
        outcomes = {
            index: outcome_of(submit, call, rank, arena, sets[tuple(call.members)], index == last)
            for index, call in own
        }
        for index, call in reversed(own) if rank == 1 else own:
            outcome, where = outcomes[index], f"thread {thread}, burst {burst}: {call}"
            if isinstance(outcome, int):
                outcome = outcome_of(rf.synchronize, outcome)
            fails = any(index in refused for refused in refusals)
            counts[fails] += 1
            if fails:
                kind = (TypeError, ValueError) if index in refusals[rank] else rf.MismatchError
                assert isinstance(outcome, kind), f"{where} gave {outcome!r}"
                continue
            assert not isinstance(outcome, Exception), f"{where} gave {outcome!r}"
            outputs = outcome if isinstance(outcome, tuple) else [outcome]
            expected = expected_of(call, rank, arenas)
            for got, right, place in zip(outputs, expected, tensors_of(call, rank, after)):
                np.testing.assert_array_equal(got, right, where, strict=True)
                if call.writes:
                    place[...] = right
        np.testing.assert_array_equal(arena, after, f"thread {thread}, burst {burst}")
    return counts


@pytest.fixture(scope="module")
def two_hosts():
    with Job("aab") as job:
        yield job
        assert job.close() == 0


@pytest.mark.quick_only("2")
@pytest.mark.parametrize("seed", range(4))
def test_every_result_is_numpys_or_an_error_on_all_ranks(two_hosts, seed):
    def case(rank):
        subsets = [rf.add_process_set(ranks) for ranks in SETS[1:]]
        sets = dict(zip(map(tuple, SETS), [rf.global_process_set, *subsets]))
        with ThreadPoolExecutor(len(SETS)) as pool:
            arguments = map(itertools.repeat, (rank, sets, seed))
            counts = list(pool.map(run_thread, *arguments, range(len(SETS))))
        for subset in subsets:
            rf.remove_process_set(subset)
        return np.sum(counts, axis=0).tolist()

    for results, errors in two_hosts.run(case):
        assert results > 80
        assert errors > 40
