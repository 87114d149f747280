"""`smdistributed.dataparallel.torch`: its own interface, and the `smddp` back end."""

import os
import sys
import warnings

import pytest
import torch
from torch import nn

from jobs import RINGFUSE, Job, succeed
from torch_support import batch, mlp, sgd


@pytest.fixture(scope="module")
def smddp_job():
    """Under mpirun, whose variables alone say what the ranks are."""

    def start(rank):
        import smdistributed.dataparallel.torch.distributed as dist

        assert (dist.is_available(), dist.is_initialized()) == (True, False)
        dist.init_process_group("ignored")

    with Job("aa", init=False) as job:
        job.run(start)
        yield job
        assert job.close() == 0


def test_the_collectives(smddp_job):
    def case(rank):
        import smdistributed.dataparallel.torch.distributed as dist

        assert (dist.get_rank(), dist.get_local_rank()) == (rank, rank)
        assert dist.get_world_size(dist.group.WORLD) == 2
        ops = dist.ReduceOp
        for op, expected in (ops.AVERAGE, 1.5), (ops.SUM, 3), (ops.MIN, 1), (ops.MAX, 2):
            x = torch.tensor([rank + 1.0])
            assert dist.all_reduce(x, op, dist.group.WORLD) is None
            assert x == expected
        x = torch.tensor([rank + 1.0])
        dist.all_reduce(x, async_op=True).wait()
        assert x == 3
        x, parts = torch.tensor([rank]), [torch.tensor([9]), torch.tensor([9])]
        dist.all_gather(parts, x)
        dist.broadcast(x)
        assert (x, parts) == (0, [0, 1])
        came, sent = torch.empty(2 + 2 * rank), torch.arange(3.0) + 10 * rank
        dist.all_to_all_single(
            output_t=came, input_t=sent, output_split_sizes=[rank + 1] * 2, input_split_sizes=[1, 2]
        )
        assert came.tolist() == [[0, 10], [1, 2, 11, 12]][rank]
        dist.barrier(async_op=True).wait()

    smddp_job.run(case)


def test_its_ddp_trains_as_one_process_does(smddp_job):
    def train(model, ranks, no_sync):
        model.double()  # As scripts move the model to a GPU after the wrapping.
        optimizer = sgd(model.parameters())

        def backward(step):
            (sum(model(batch(r, step)).square().mean() for r in ranks) / len(ranks)).backward()

        for step in 0, 2, 4:
            optimizer.zero_grad()
            with no_sync():
                backward(step)
            backward(step + 1)
            optimizer.step()
        return list(model.parameters())

    def case(rank):
        from smdistributed.dataparallel.torch import parallel
        from smdistributed.dataparallel.torch.parallel.distributed import DistributedDataParallel

        assert parallel.DistributedDataParallel is DistributedDataParallel
        ours, plain = DistributedDataParallel(mlp(rank).float()), mlp(0).float()
        torch.testing.assert_close(ours.state_dict(), nn.ModuleDict({"module": plain}).state_dict())
        if rank == 0:
            with torch.no_grad():
                ours(batch(0, 0).float())
        expected = train(plain, [0, 1], torch.enable_grad)
        torch.testing.assert_close(train(ours, [rank], ours.no_sync), expected)

    smddp_job.run(case)


def test_its_ddp_may_look_for_unused_parameters_and_does_not_warn(smddp_job):
    def case(rank):
        from smdistributed.dataparallel.torch.parallel import DistributedDataParallel

        model = nn.Linear(1, 1)
        model.unused = nn.Parameter(torch.ones(1))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            wrapped = DistributedDataParallel(model, find_unused_parameters=True)
            for _ in range(2):
                wrapped(torch.tensor([rank + 1.0])).backward()
        return model.weight.grad.item(), model.unused.grad

    assert smddp_job.run(case) == [(3, None)] * 2


@pytest.mark.alternate
@pytest.mark.full
def test_the_back_end_needs_no_ranks_from_the_script():
    def case(rank):
        import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401

        variables = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
        torch.distributed.init_process_group(backend="smddp")
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        model(torch.tensor([[rank + 1.0]])).sum().backward()
        return variables, torch.distributed.get_backend(), model.module.weight.grad.item()

    with Job("aa", init=False, launcher=[RINGFUSE, "run", "--gloo"]) as job:
        assert job.run(case) == [([rank, "2", rank], "smddp", 1.5) for rank in "01"]
        assert job.close() == 0


@pytest.mark.alternate
@pytest.mark.full
def test_without_a_launcher_the_job_has_one_rank():
    program = """import sys, smdistributed.dataparallel.torch.distributed as dist
dist.init_process_group()
print(dist.is_available(), dist.get_world_size(), dist.get_local_rank())
print("tensorflow" in sys.modules)"""
    assert succeed(sys.executable, "-c", program) == "False 1 0\nFalse\n"
