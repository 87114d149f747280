"""Scripts for torchrun under `ringfuse run`."""

import json
import re
import sys

import pytest

from jobs import RINGFUSE, Job, needs_mpi, succeed, unused_port

NAMES = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT"


def variables_under(*options, **variables):
    program = f"import json, os; print(json.dumps([os.environ[n] for n in {NAMES.split()}]))"
    printed = succeed(
        RINGFUSE, "run", "-np", 2, *options, sys.executable, "-c", program, **variables
    )
    return sorted(map(json.loads, re.findall(r'\[".*\]', printed)))


@pytest.mark.parametrize("controller", ["--mpi", "--gloo"])
def test_each_rank_gets_them(controller):
    if controller == "--mpi":
        needs_mpi()
    first, second = variables_under(controller)
    assert first[:6] == ["0", "2", "0", "2", "0", "127.0.0.1"]
    assert second == ["1", "2", "1", "2", "0", *first[5:]]


def test_the_users_own_master_holds():
    ranks = variables_under("--gloo", MASTER_ADDR="localhost", MASTER_PORT="1234", RANK="7")
    assert [(rank[0], *rank[5:]) for rank in ranks] == [(r, "localhost", "1234") for r in "01"]


@pytest.fixture(scope="module")
def launched():
    launcher = [RINGFUSE, "run", "--mpi", "--replace", "gloo"]
    needs_mpi()
    with Job("aa", init=False, launcher=launcher, GLOO_SOCKET_IFNAME="lo") as job:
        yield job
        assert job.close() == 0


def start_and_look(rank, /, **options):
    """The default group's transport, and whether anything listens at MASTER_PORT."""
    import os

    import psutil
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", **options)
    dist.all_gather_object(ranks := [None, None], rank)
    ports = {each.laddr.port for each in psutil.net_connections() if each.status == "LISTEN"}
    transport = dist.group.WORLD._get_backend(torch.device("cpu")).communicator.transport()
    dist.barrier()
    dist.destroy_process_group()
    return ranks, transport, int(os.environ["MASTER_PORT"]) in ports


@pytest.mark.full
def test_the_back_end_keeps_the_launchers_transport_and_opens_no_store(launched):
    assert launched.run(start_and_look) == [([0, 1], "mpi", False)] * 2


@pytest.mark.full
def test_a_script_may_number_the_ranks_otherwise(launched):
    results = launched.run(lambda rank: start_and_look(rank, rank=1 - rank, world_size=2))
    assert results == [([1, 0], "tcp", False)] * 2


def test_a_script_that_names_a_port_gets_torchs_store_there(launched):
    port = str(unused_port())

    def case(rank):
        import os
        from unittest import mock

        with mock.patch.dict(os.environ, MASTER_PORT=port):
            return start_and_look(rank)

    assert launched.run(case) == [([0, 1], "mpi", True)] * 2


def test_the_launchers_store_answers_as_torchs_own_and_serves_gloo(launched):
    def case(rank):
        from datetime import timedelta

        import torch
        import torch.distributed as dist

        def answers(store):
            store.set("text", "é")
            swaps = [("new", "x", "y"), ("new", "", "a"), ("new", "b", "c"), ("new", "a", "d")]
            with pytest.raises(RuntimeError, match=r"(?i)timeout"):
                store.wait(["never"], timedelta(milliseconds=10))
            return [
                *(store.add("count", amount) for amount in (-2, 5)),
                *(store.compare_set(*swap) for swap in swaps),
                *map(store.get, ("text", "count")),
                *map(store.check, (["text", "new"], ["text", "never"])),
                *map(store.delete_key, ("text", "text")),
            ]

        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        assert answers(dist.PrefixStore(str(rank), store)) == answers(dist.HashStore())
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("real", store), rank, 2)
        gloo.allreduce([total := torch.tensor(rank + 1)]).wait()
        dist.barrier()
        dist.destroy_process_group()
        return total.item()

    assert launched.run(case) == launched.run(case) == [3, 3]
