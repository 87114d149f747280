"""int8 and int4 gradients in torch. tests/cpp/quantized_test.cpp has the sums' own properties."""

import json
import queue
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import ringfuse.torch as rf
from jobs import RINGFUSE, SCRIPTS, on_ranks, run, succeed
from ringfuse.torch._distributed import joining
from torch_support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="quantized sums are for the CPU")
SCRIPT = sys.executable, SCRIPTS / "quantized_script.py"
APART = "sh", "-c", 'RINGFUSE_HOST_ID=$$ exec "$0" "$@"'
CODES = {"int8": 127, "int4": 7}


class Scales(nn.Module):
    """Its gradients are known, and neighbours in a bucket differ in size by 10**12."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(count) for count in (70, 3, 3001, 5, 900))
        self.table = nn.Embedding(4, 2, sparse=True)

    def gradients_on(self, rank):
        return [
            torch.sin(torch.arange(len(weight)) + rank + 1.0) * 1e6 ** (-1) ** i
            for i, weight in enumerate(self.weights)
        ]

    def forward(self, rank):
        rows = self.table(torch.tensor(rank)).sum()
        return rows + sum(w @ g for w, g in zip(self.weights, self.gradients_on(rank)))


@pytest.mark.parametrize("backend", ["ringfuse", "gloo"])
@pytest.mark.parametrize("name", CODES)
@on_ranks("torchrun_pair")
def test_the_hook_averages_each_gradient_at_its_own_scale(rank, name, backend):
    group, model = dist.new_group(backend=backend), Scales()
    ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002)
    ddp.register_comm_hook(group, rf.compression_hook(getattr(rf.Compression, name)))
    for _ in range(3):  # DDP makes new buckets after the first.
        ddp.zero_grad()
        ddp(rank).backward()
        for weight, *inputs in zip(model.weights, *map(model.gradients_on, range(2))):
            exact, step = sum(inputs) / 2, float(torch.cat(inputs).abs().max()) / CODES[name]
            assert 0 < (weight.grad - exact).abs().max() < 1.7 * step
            dist.broadcast(first := weight.grad.clone(), 0)
            assert torch.equal(weight.grad, first)
        assert_close(model.table.weight.grad.to_dense()[:, 0], torch.tensor([0.5, 0.5, 0, 0]))
    dist.destroy_process_group(group)


@on_ranks("torchrun_pair")
def test_the_hook_serves_ranks_with_uneven_inputs(rank):
    model = nn.Linear(1, 1, bias=False)
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, rf.compression_hook(rf.Compression.int8))
    with ddp.join():
        for step in range(2 + rank):
            ddp.zero_grad()
            ddp(torch.ones(1)).backward()
            assert float(model.weight.grad) == pytest.approx(1 if step < 2 else 0.5, rel=0.02)


@on_ranks("torchrun_pair")
def test_the_hook_refuses_to_average_over_the_ranks_that_are_left(rank):
    hook = rf.compression_hook(rf.Compression.int8)
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    ddp.join(divide_by_initial_world_size=False)
    ddp.register_comm_hook(None, hook)
    with pytest.raises(NotImplementedError, match="how many ranks are left"):
        ddp.join(divide_by_initial_world_size=False)


@on_ranks("torchrun_pair")
def test_a_rank_says_that_it_waits_for_one_that_does_not_compress(rank):
    group, said = dist.new_group(backend="gloo"), queue.Queue()
    ddp = DistributedDataParallel(nn.Linear(1, 1), process_group=group)
    ddp.register_comm_hook(group, rf.compression_hook(rf.Compression.int8))
    loss = ddp(torch.ones(1))

    def release_the_other(line):
        said.put(line)
        dist.barrier()

    if rank == 0:
        with mock.patch.multiple(joining, _PATIENCE_SECONDS=0, _say=release_the_other):
            loss.backward()
        assert "All need the same RINGFUSE_COMPRESSION" in said.get_nowait()
    else:
        dist.barrier()
        loss.backward()
    dist.destroy_process_group(group)


@on_ranks("torchrun_pair")
def test_the_hook_averages_complex_gradients_exactly(rank):
    model = nn.Linear(4, 1, bias=False, dtype=torch.cfloat)
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, rf.compression_hook(rf.Compression.int8))
    ddp(torch.full((4,), (1 + 2 * rank) * (1 + 1j))).real.backward()
    assert model.weight.grad.tolist() == [[2 - 2j] * 4]


def test_the_hook_refuses_a_compressor_of_the_programs_own():
    with pytest.raises(ValueError, match="only Ringfuse's own"):
        rf.compression_hook(type("Own", (rf.Compression.none,), {}))


def errors_of(*command, **variables):
    printed = succeed(*command, GLOO_SOCKET_IFNAME="lo", **variables)
    return json.loads(printed[printed.index("{") : printed.rindex("}") + 1])


def test_the_flag_compresses_ddps_gradients_and_nothing_else():
    launcher = RINGFUSE, "run", "--gloo", "-np", 2, "--compression", "INT8"
    errors = errors_of(*launcher, *APART, *SCRIPT, "ddp", "buckets", "misspelt", "join")
    assert "how many ranks are left" in errors.pop("join")
    assert "__init__() got an unexpected keyword" in errors.pop("misspelt")
    assert max(errors.pop("default_buckets")) == 2
    assert max(errors.pop("own_buckets")) >= 7  # Older torch starts with one of 1 MiB.
    assert 0 < errors.pop("ddp") < 2 / 127
    assert 0 < errors.pop("copy") < 2 / 127
    assert errors == {"own_hook": 0, "all_reduce": 0}


def test_the_flag_compresses_an_optimizers_gradients_as_the_timeline_shows(tmp_path):
    trace = tmp_path / "trace.json"
    launcher = RINGFUSE, "run", "--gloo", "-np", 2, "--timeline-filename", trace
    errors = errors_of(*launcher, "--compression", "int8", *APART, *SCRIPT, "horovod")
    assert 0 < errors.pop("optimizer") < 2 / 127
    assert errors == {"allreduce": 0}
    transfers = [e["args"] for e in json.loads(trace.read_text()) if e["name"] == "MPI_ALLREDUCE"]
    large = [each for each in transfers if each["bytes"] == 4 * 64_000]
    assert {(each.get("compression"), each["wire_bytes"]) for each in large} == {
        ("int8", 66_000),
        (None, 256_000),
    }


@pytest.mark.full
@pytest.mark.parametrize("replaced", ["", "gloo"])
def test_the_variable_reaches_a_script_that_imports_only_torch(replaced):
    variables = {"RINGFUSE_COMPRESSION": "int4", "RINGFUSE_REPLACE": replaced}
    launcher = RINGFUSE, "run", "--gloo", "-np", 2
    errors = errors_of(*launcher, *APART, *SCRIPT, "ddp", "compiled", **variables)
    assert 2 / 127 < errors["ddp"] < 2 / 7
    assert 2 / 127 < errors["compiled"] < 2 / 7
    assert not [each for each in errors["warnings"] if "Dynamo" in each]


@pytest.mark.full
def test_a_16_bit_flag_leaves_ddps_buckets_alone():
    launcher = RINGFUSE, "run", "--gloo", "-np", 2, "--compression", "fp16"
    assert errors_of(*launcher, *SCRIPT, "buckets")["default_buckets"] == [1, 7]


@pytest.mark.full
def test_on_one_host_the_flag_changes_nothing():
    launcher = RINGFUSE, "run", "--gloo", "-np", 2, "--compression", "int4"
    assert set(errors_of(*launcher, *SCRIPT, "ddp", "horovod").values()) == {0}


@pytest.mark.full
def test_a_wrong_value_of_the_variable_is_named():
    finished = run(sys.executable, "-c", "import torch", RINGFUSE_COMPRESSION="int3")
    assert "RINGFUSE_COMPRESSION must be one of none, fp16, bf16, int8, int4" in finished.stderr
