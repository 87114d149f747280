"""The kernels, streams and NCCL on real GPUs. `make gpu-check` adds the torch tests."""

import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import ringfuse as rf
from gpu_support import gpu_job, needs_gpu, stall
from ringfuse.torch import DistributedOptimizer

pytestmark = needs_gpu

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
LAYOUTS = [lambda x: x, lambda x: x.flatten()[1:], lambda x: x.T, lambda x: x[::2, 1::3]]
ORACLES = {
    rf.Sum: lambda x: x.sum(0),
    rf.Average: lambda x: x.mean(0),
    rf.Min: lambda x: x.amin(0),
    rf.Max: lambda x: x.amax(0),
    rf.Product: lambda x: x.prod(0),
}


@pytest.fixture(scope="module", params=["a", "aab"])
def gpu_ranks(request):
    with gpu_job(request.param) as running:
        yield running


def values(rank, rows, columns=37):
    """Small whole numbers, whose period is a prime so that a misplaced slice shows."""
    index = torch.arange(rows * columns, device="cuda")
    return (1 + (index % 61 + 1) * (rank + 2) // 7 % 4).reshape(rows, columns)


def of_all(make):
    return torch.stack([make(rank).double() for rank in range(rf.size())])


def test_every_dtype_op_and_layout_is_reduced_alone_and_fused(gpu_ranks):
    def check(rank):
        for dtype, (op, oracle) in itertools.product(FLOATS + INTEGERS, ORACLES.items()):
            tensors = [layout(values(rank, 301).to(dtype)) for layout in LAYOUTS]
            whole = oracle(of_all(lambda rank: values(rank, 301))).to(dtype)
            torch.testing.assert_close(rf.allreduce(tensors[0], op=op), whole)
            rf.grouped_allreduce_(tensors, op=op)
            torch.testing.assert_close(tensors, [layout(whole) for layout in LAYOUTS])

    gpu_ranks.run(check)


def test_scaling_and_compression_round_as_torch_does(gpu_ranks):
    def check(rank):
        noise = torch.randn(70_001, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        wires = {torch.float16: rf.Compression.fp16, torch.bfloat16: rf.Compression.bf16}
        for dtype, (wire, compression) in itertools.product(FLOATS[2:], wires.items()):
            own = (noise * (rank == 0)).float().to("cuda", dtype)
            options = {"prescale_factor": 2, "postscale_factor": 0.25, "compression": compression}
            expected = (2 * noise.float()).to(wire).to("cuda", dtype) / 4
            assert torch.equal(rf.allreduce(own, op=rf.Sum, **options), expected)
        for dtype in [*FLOATS, torch.complex64, torch.int32]:
            ones = torch.ones(2**20 + 1, dtype=dtype, device="cuda")
            got = rf.allreduce(ones, op=rf.Sum, prescale_factor=4, postscale_factor=0.5)
            assert torch.equal(got, ones * 2 * rf.size())

    gpu_ranks.run(check)


def test_an_average_that_fits_its_dtype_does_not_overflow(gpu_ranks):
    def check(rank):
        cases = [(torch.float16, 49152), (torch.int8, -128), (torch.int64, 1 - 2**63)]
        for dtype, value in cases:
            assert rf.allreduce(torch.tensor([value], dtype=dtype, device="cuda")).item() == value
        assert rf.allreduce(torch.tensor([-1 - (rank > 0)], device="cuda")).item() == -1

    gpu_ranks.run(check)


def test_rows_are_gathered_scattered_and_dealt(gpu_ranks):
    def check(rank):
        size = rf.size()
        for dtype, strided in itertools.product([torch.bool, torch.half, torch.cdouble], [0, 1]):

            def make(rank, rows, dtype=dtype, strided=strided):
                dense = (values(rank, rows) - 1).to(dtype)
                return dense.T.contiguous().T if strided and rank == 0 else dense

            for rows in [[3] * size, list(range(size))]:
                expected = torch.cat([make(peer, rows[peer]) for peer in range(size)])
                assert torch.equal(rf.allgather(make(rank, rows[rank])), expected)
            assert torch.equal(rf.broadcast(make(rank, 5), size - 1), make(size - 1, 5))
            got, _ = rf.alltoall(make(rank, size * rank), [rank] * size)
            shares = [make(peer, size * peer)[rank * peer :][:peer] for peer in range(size)]
            assert torch.equal(got, torch.cat(shares))
        for rows in [2 * size, 2 * size + 1]:
            whole = of_all(lambda rank, rows=rows: values(rank, rows)).sum(0)
            got = rf.reducescatter(values(rank, rows).double(), op=rf.Sum)
            assert torch.equal(got, whole.tensor_split(size)[rank])

    gpu_ranks.run(check)


def test_tensors_longer_than_the_fusion_buffer(gpu_ranks):
    def check(rank):
        expected = of_all(lambda rank: values(rank, 500_000)).sum(0).float()
        for layout in LAYOUTS[:3]:
            got = rf.allreduce_(layout(values(rank, 500_000).float()), op=rf.Sum)
            assert torch.equal(got, layout(expected))

    gpu_ranks.run(check)


def test_adasum_averages_within_a_host_and_combines_the_hosts(gpu_ranks):
    def check(rank):
        vectors = of_all(lambda rank: values(rank, 1001).flatten() - rank)
        a, b = (vectors[:2].mean(0), vectors[2]) if rf.size() == 3 else (vectors[0], vectors[0])
        expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
        for dtype in FLOATS:
            got = rf.allreduce(vectors[rank].to(dtype), op=rf.Adasum)
            torch.testing.assert_close(got, expected.to(dtype))

    gpu_ranks.run(check)


def test_streams_are_ordered_and_the_host_does_not_wait(gpu_ranks):
    def check(rank):
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        for seconds in [0, 0.5]:  # The first time round loads torch's kernels, which waits.
            with torch.cuda.stream(producer):
                tensor = torch.zeros(1 << 20, device="cuda")
                stall(seconds)
                handle = rf.allreduce_async(tensor.add_(1), op=rf.Sum)
                del tensor
                torch.full((1 << 20,), 99.0, device="cuda")  # It would reuse the memory.
            with torch.cuda.stream(consumer):
                doubled = 2 * rf.synchronize(handle)
                gathered = rf.allgather(doubled[:1])
            assert seconds == 0 or not (producer.query() or consumer.query())
            torch.cuda.synchronize()
            assert doubled.unique().tolist() == gathered.unique().tolist() == [2 * rf.size()]

    gpu_ranks.run(check)


def test_a_bucket_waits_for_gradients_that_other_streams_write(gpu_ranks):
    def check(rank):
        side = torch.cuda.Stream()
        early, late = (torch.zeros(3, device="cuda", requires_grad=True) for _ in range(2))
        optimizer = DistributedOptimizer(torch.optim.SGD([early, late], lr=1))
        for step in range(1, 4):
            optimizer.zero_grad()
            loss = (late * step).sum()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                slow = early * (step + rank)
                slow.register_hook(lambda _: stall(0.1))
                slow_loss = slow.sum()
            torch.autograd.backward([loss, slow_loss])
            assert early.grad.tolist() == pytest.approx([step + (rf.size() - 1) / 2] * 3)
            optimizer.step()

    gpu_ranks.run(check)


def test_a_tensor_is_let_go_without_a_further_call(gpu_ranks):
    def check(rank):
        before = torch.cuda.memory_allocated()
        rf.allreduce_(torch.ones(1 << 20, device="cuda"))
        torch.cuda.synchronize()
        while torch.cuda.memory_allocated() > before:
            time.sleep(0.01)

    gpu_ranks.run(check)


def test_a_wait_frees_the_tensor_though_the_gpu_is_behind(gpu_ranks):
    def check(rank):
        rf.allreduce_(torch.ones(1 << 20, device="cuda"))
        torch.cuda.synchronize()
        before = torch.cuda.memory_allocated()
        stall(0.3)
        rf.synchronize(rf.allreduce_async_(torch.ones(1 << 20, device="cuda")))
        assert torch.cuda.memory_allocated() <= before
        assert not torch.cuda.current_stream().query()

    gpu_ranks.run(check)


def test_gradients_of_every_layout_end_up_in_one_flat_tensor(gpu_ranks):
    def check(rank):
        def gradients(of_rank, wrap):
            torch.manual_seed(0)
            layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 5, 1), nn.Flatten(), nn.Linear(20, 3)
            model = nn.Sequential(*layers).cuda().double().to(memory_format=torch.channels_last)
            optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0))
            for _ in range(3):
                optimizer.zero_grad()
                model(values(of_rank, 6, 16).view(2, 3, 4, 4).double()).square().sum().backward()
                optimizer.step()
            return [parameter.grad for parameter in model.parameters()]

        got = gradients(rank, DistributedOptimizer)
        alone = [gradients(peer, lambda plain: plain) for peer in range(rf.size())]
        torch.testing.assert_close(got, [sum(each) / rf.size() for each in zip(*alone)])
        assert [each.stride() for each in got] == [each.stride() for each in alone[0]]
        assert rf.size() == 1 or len({each.untyped_storage().data_ptr() for each in got}) == 1

    gpu_ranks.run(check)


def test_the_driver_says_where_managed_memory_is(gpu_ranks):
    cupy = pytest.importorskip("cupy", reason="this GPU test needs CuPy")

    def check(rank):
        with cupy.cuda.Device(gpu := torch.cuda.current_device()):
            array = cupy.ndarray(5, cupy.float32, cupy.cuda.malloc_managed(20))
            array[:] = 1
            assert rf.allreduce_(array, op=rf.Sum).get().tolist() == [rf.size()] * 5
        capsule = torch.utils.dlpack.to_dlpack(torch.ones(1, device="cuda"))
        with ThreadPoolExecutor() as with_no_context:  # As TensorFlow's threads may be.
            assert with_no_context.submit(rf._core.gpu_of_memory, capsule).result() == gpu

    gpu_ranks.run(check)


def test_cupy_arrays_follow_cupys_stream(gpu_ranks):
    cupy = pytest.importorskip("cupy", reason="this GPU test needs CuPy")

    def check(rank):
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            array = cupy.zeros((4, 3), cupy.float32)
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                stall(0.1)
            array += 1
            total = rf.synchronize(rf.allreduce_async(array.T[::-1], op=rf.Sum))
            assert isinstance(total, cupy.ndarray)
            assert rf.allgather(total).get().tolist() == [[rf.size()] * 4] * 3 * rf.size()

    gpu_ranks.run(check)


def test_any_other_dlpack_array_is_finished_when_it_comes_back(gpu_ranks):
    pytest.importorskip("jax", reason="this GPU test needs JAX")

    def check(rank):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        array = jax.device_put(np.arange(6.0) + rank, jax.devices()[torch.cuda.current_device()])
        total = rf.allreduce(array * 2, op=rf.Max)
        assert total.devices() == array.devices()
        assert total.tolist() == [2 * (i + rf.size() - 1) for i in range(6)]
        assert rf.allgather(array[:1]).tolist() == list(range(rf.size()))

    gpu_ranks.run(check)


def test_overlapping_sets_and_join(gpu_ranks):
    def check(rank):
        if rf.size() == 3:
            sets = [rf.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
            mine = [each for each in sets if each.included()][:: -1 if rank == 1 else 1]
            for _ in range(5):
                own = torch.full((9,), rank + 1, device="cuda")
                handles = [rf.allreduce_async(own, op=rf.Sum, process_set=each) for each in mine]
                totals = [rf.synchronize(handle)[0].item() for handle in handles]
                assert totals == [sum(each.ranks) + 2 for each in mine]
            assert all(rf.remove_process_set(each) for each in sets)
        for step in range(rank + 1):
            assert rf.allreduce(torch.tensor(rank + 1.0).cuda(), op=rf.Min).item() == step + 1
        rf.join()

    gpu_ranks.run(check)


def test_the_timeline_has_the_gpus_own_times(gpu_ranks, tmp_path):
    path = str(tmp_path / "trace.json")

    def record(rank):
        tensor = torch.ones(1 << 20, device="cuda")
        rf.start_timeline(path)
        stall(0.3)
        rf.allreduce_(tensor, name="late")
        rf.stop_timeline()

    gpu_ranks.run(record)
    events = json.loads((tmp_path / "trace.json").read_text())
    for rank in range(gpu_ranks.size):
        named = {event["name"]: event for event in events if event["pid"] == rank}
        launch, work = named["LAUNCH_ALLREDUCE"], named["NCCL_ALLREDUCE"]
        assert work["args"]["tensors"] == ["allreduce.late"]
        assert work["ts"] > launch["ts"] + launch["dur"]
