"""Ringfuse under Horovod's names, and beside the numbers of real Horovod."""

import os
import pickle
import sys

import horovod
import horovod.torch as hvd
import pytest
import torch
from horovod.common import exceptions, process_sets, util
from horovod.runner.common.util.env import get_env_rank_and_size
from horovod.runner.util.threads import in_thread

import horovod_script
import ringfuse.torch
from adapter_support import assert_same_cases, process_set_of, recorded
from jobs import ELSEWHERE, INSTALL_SECONDS, RINGFUSE, TESTS, python_with, succeed


def test_a_script_gives_the_numbers_that_real_horovod_gave(torch_job):
    got, *_ = torch_job.run(lambda rank: horovod_script.numbers())
    expected = recorded(f"horovod-{torch_job.size}-ranks")
    for cases in got, expected:
        del cases["gradient of allreduce Max"]  # Horovod's is not the derivative.
        del cases["reduced twice"]  # Horovod sums the sum, and Ringfuse does not.
    assert_same_cases(got, expected)


def test_the_aliases_are_ringfuses_own_objects():
    assert horovod.__version__ == "0.28.1"
    for name in set(ringfuse.torch.__all__) - {"elastic"}:  # That is a package of aliases itself.
        assert getattr(hvd, name) is getattr(hvd.mpi_ops, name) is getattr(ringfuse.torch, name)
    for name in ringfuse.torch.elastic.__all__:
        assert getattr(hvd.elastic, name) is getattr(ringfuse.torch.elastic, name)
    ops = hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product
    assert ops == (0, 1, 2, 3, 4, 5)
    assert hvd.compression.NoneCompressor is hvd.Compression.none
    assert hvd.compression.FP16Compressor is hvd.Compression.fp16
    assert hvd.optimizer.DistributedOptimizer is hvd.DistributedOptimizer
    assert hvd.functions.broadcast_parameters is hvd.broadcast_parameters
    assert hvd.sync_batch_norm.SyncBatchNorm is hvd.SyncBatchNorm
    assert process_sets.global_process_set is hvd.global_process_set
    assert exceptions.HorovodInternalError is hvd.HorovodInternalError
    assert issubclass(hvd.HorovodInternalError, RuntimeError)
    assert pickle.loads(pickle.dumps(exceptions.HostsUpdatedInterrupt(True))).skip_sync is True
    mismatch = exceptions.HorovodVersionMismatchError("pytorch", "2.1", "2.0")
    assert isinstance(mismatch, ImportError)
    assert (mismatch.name, mismatch.version, mismatch.installed_version) == (
        "pytorch",
        "2.1",
        "2.0",
    )


def test_the_package_brings_its_submodules_and_no_framework():
    program = """import sys, horovod
assert horovod.runner.run is horovod.run
horovod.common.exceptions, horovod.common.process_sets, horovod.common.util
assert "torch" not in sys.modules"""
    succeed(sys.executable, "-c", program)


def test_the_features_answer_under_horovods_names(torch_pair):
    built = {"mpi": True, "gloo": True, "ddl": False, "ccl": False, "nccl": hvd.nccl_built() > 0}
    for name, expected in built.items():
        assert bool(getattr(hvd, f"{name}_built")()) is expected
        assert bool(getattr(util, f"{name}_built")(verbose=True)) is expected
    assert hvd.cuda_built() >= built["nccl"] >= hvd.rocm_built()
    in_use = torch_pair.run(
        lambda rank: (hvd.mpi_enabled(), hvd.gloo_enabled(), hvd.mpi_threads_supported())
    )
    assert in_use == [(True, False, True)] * 2


def test_horovod_run_calls_a_function_on_every_rank():
    def work(factor):
        hvd.init()
        return hvd.allreduce(torch.tensor(factor * hvd.rank())).item(), hvd.gloo_enabled()

    assert horovod.run(work, args=(3.0,), num_proc=2, use_gloo=True) == [(1.5, True)] * 2


def test_a_compressor_may_be_called_and_subclassed():
    class Own(hvd.compression.Compressor):
        compress = staticmethod(hvd.Compression.fp16.compress)
        decompress = staticmethod(hvd.Compression.fp16.decompress)

    packed, context = Own().compress(torch.ones(2, requires_grad=True))
    assert (packed.dtype, packed.requires_grad) == (torch.float16, True)
    assert Own.decompress(packed, context).dtype == torch.float32
    assert Own.compress(torch.arange(2))[0].dtype == torch.int64


def test_the_job_describes_itself(torch_trio, tmp_path):
    def case(rank):
        assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (rank, 3, rank, 3)
        assert (hvd.cross_rank(), hvd.cross_size(), hvd.mpi_ops.is_homogeneous()) == (0, 1, True)
        assert get_env_rank_and_size() == (rank, 3)
        with process_set_of([2, 0]) as ends:
            assert str(ends) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
            assert hvd.mpi_ops._basics._get_process_set_ids_and_ranks() == {0: [0, 1, 2], 1: [0, 2]}
            if ends.included():
                assert hvd.broadcast_object(rank, 2, process_set=ends) == 2
            else:
                with pytest.raises(ValueError, match="not a member"):
                    hvd.allreduce(torch.ones(1), process_set=ends)
        hvd.start_timeline(str(tmp_path / "timeline.json"), mark_cycles=True)
        hvd.allreduce(torch.ones(1), name="seen")
        hvd.stop_timeline()

    torch_trio.run(case)
    assert "allreduce.seen" in (tmp_path / "timeline.json").read_text()


def test_the_helpers_that_other_libraries_import(monkeypatch):
    monkeypatch.setenv("KEPT", "before")
    with util.env(KEPT="during", ADDED="1", SKIPPED=None):
        assert (os.environ["KEPT"], os.environ["ADDED"]) == ("during", "1")
    assert [os.environ.get(name) for name in ("KEPT", "ADDED", "SKIPPED")] == ["before", None, None]
    cached = util._cache(lambda size: [0] * size)
    assert cached(2) is cached(2)
    assert [util.extension_available(n) for n in ("torch", "mxnet", "cnn")] == [True, False, False]
    assert util.gpu_available("torch") == torch.cuda.is_available()
    assert util.is_version_greater_equal_than("2.10.0+cpu", "2.9.1")
    assert not util.is_version_greater_equal_than("2.9.1rc1", "2.9.1")
    with pytest.raises(ValueError, match="major"):
        util.is_version_greater_equal_than("2.9.1", "2.9")
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    assert list(filter(util.num_rank_is_power_2, range(9))) == [1, 2, 4, 8]
    assert [util.is_iterable(value) for value in ("", 1)] == [True, False]
    seen = []
    in_thread(lambda x: seen.append(x) or 1 / 0, (7,), silent=True).join()
    assert seen == [7]
    assert get_env_rank_and_size() == (0, 1)
    with util.env(PMI_RANK="1"), pytest.raises(RuntimeError, match="PMI_SIZE"):
        get_env_rank_and_size()


def test_a_real_horovod_outranks_the_aliases_except_under_our_launcher(tmp_path):
    program = """
import sys
assert "ringfuse" not in sys.modules
sys.path.append(sys.argv[1])
import horovod
print(horovod.__version__, "torch" in sys.modules)
"""
    (tmp_path / "horovod").mkdir()
    assert succeed(sys.executable, "-c", program, tmp_path) == "0.28.1 False\n"
    (tmp_path / "horovod/__init__.py").write_text("__version__ = 'real'")
    assert succeed(sys.executable, "-c", program, tmp_path) == "real False\n"
    assert "0.28.1 False" in succeed(
        RINGFUSE, "run", "-np", 1, sys.executable, "-c", program, tmp_path
    )


def test_the_module_that_ignite_tries_first_is_missing():
    with pytest.raises(ImportError):
        import horovod.run.runner  # noqa: F401


@pytest.mark.full
@pytest.mark.parametrize(
    "packages", [["torch==2.1.*", "numpy<2", "setuptools<80"], ["torch"]], ids=["2.1", "newest"]
)
def test_one_wheel_passes_the_torch_tests(wheel, tmp_path, packages):
    python = python_with(tmp_path, wheel, "ml_dtypes", *packages)
    files = [TESTS / "torch_adapter", TESTS / "elastic/test_elastic_torch.py"]
    succeed(python, "-m", "pytest", *ELSEWHERE, *files, timeout=INSTALL_SECONDS)
