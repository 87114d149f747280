"""A commit, while the host is ahead of its GPU."""

import threading

import numpy as np
import pytest

import fake_gpu
import ringfuse as rf
from jobs import RINGFUSE
from ringfuse._comm import world
from ringfuse.elastic import ObjectState


def start_sum(weights):
    """Returns once it is launched."""
    rf.allreduce_(fake_gpu.like_cupy(weights), op=rf.Sum)


def test_it_saves_what_the_collectives_gave(on_double):
    def case(rank):
        state = ObjectState(weights=np.ones(3))
        with fake_gpu.held_stream() as release:
            start_sum(state.weights)
            threading.Timer(0.1, release).start()
            state.commit()
        state.restore()
        return state.weights.tolist()

    with on_double("aa") as job:
        assert job.run(case) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("saves_in", ["commit", "sync"])
def test_it_keeps_the_last_copy_when_a_peers_collective_is_aborted(on_double, saves_in):
    """Rank 0's own kernel ends as usual, as NCCL's may when a peer's is aborted."""

    def case(rank):
        state = ObjectState(weights=np.ones(3), step=0)
        state.commit()
        state.step = 1
        with fake_gpu.held_stream() as release:
            start_sum(state.weights)
            if rank == 0:
                release()
            else:
                abort = world.communicator().abort
                threading.Timer(0.5, lambda: (abort("rank 2 is lost"), release())).start()
            with pytest.raises(rf.ShutdownError, match="rank 2 is lost"):
                getattr(state, saves_in)()
        state.restore()
        return state.step, state.weights.tolist()

    with on_double("aa", launcher=[RINGFUSE, "run", "--gloo"]) as job:
        assert job.run(case) == [(0, [1, 1, 1])] * 2
