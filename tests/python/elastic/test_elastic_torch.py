"""`horovod.torch.elastic`, across a death and a growth, and on the ranks of a running job."""

import random

import horovod.torch as hvd
import psutil
import pytest
import torch
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry

import elastic_torch_script as script
from elastic_support import ElasticJob
from gpu_support import needs_gpu
from jobs import ROOT, on_ranks


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_every_sample_is_trained_on_and_the_result_is_that_of_one_process(tmp_path, device):
    flags = "-np 3 --min-np 2 --blacklist-cooldown-range 1 1"
    on_loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with ElasticJob(tmp_path, flags, script.__file__, device, **on_loopback) as job:
        job.until(lambda: any(event.size == 2 for event in job.events("step")))
        ends = job.finish()
    events = job.events("step")
    # A step that was not committed is done again, and only its last time counts.
    latest = {(event.step, event.rank): event for event in events}
    steps = [
        [latest[step, rank] for rank in range(latest[step, 0].size)]
        for step in range(1, events[-1].step + 1)
    ]
    assert [len(ranks) for ranks in steps[: script.WAIT_AT + 2]] == [3, 3, 3, 2, 2, 2, 2, 2, 3]
    assert steps[script.WAIT_AT + 1][0].epoch == 0
    for epoch in range(script.EPOCHS):
        seen = [s for ranks in steps for e in ranks if e.epoch == epoch for s in e.samples]
        assert set(seen) == set(range(script.SAMPLES))
        assert len(seen) < script.SAMPLES + 3  # The last batch is padded.

    model, optimizer = script.set_up(seed=0)
    scheduler = script.schedule(optimizer)
    for ranks in steps:
        optimizer.zero_grad()
        script.loss_of(model, torch.tensor([s for e in ranks for s in e.samples])).backward()
        optimizer.step()
        scheduler.step()
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert [end.weights for end in ends] == [ends[0].weights] * 3
    assert ends[0].weights == pytest.approx(expected, abs=1e-10)


@on_ranks("torch_trio")
def test_the_sampler_deals_what_is_left_as_horovod_does(rank):
    sampler = hvd.elastic.ElasticSampler(range(10), seed=3)
    sampler.set_epoch(2)
    random.Random(5).shuffle(order := list(range(10)))
    assert list(sampler) == (order + order[:2])[rank::3]
    sampler.record_batch(0, 2)
    assert sampler.state_dict() == {"epoch": 2, "processed_num": 6}
    sampler.reset()
    assert (list(sampler), len(sampler)) == ((order[6:] + order[6:8])[rank::3], 2)
    sampler.load_state_dict({"epoch": 0, "processed_num": 12})
    assert list(sampler) == []
    assert list(hvd.elastic.ElasticSampler(range(1), shuffle=False)) == [0]


@on_ranks("torch_pair")
def test_a_state_syncs_and_restores_any_number_of_times(rank):
    def train():
        script.loss_of(model, torch.arange(4 + rank)).backward()
        optimizer.step()

    def values():
        moments = [each["exp_avg"] for each in optimizer.state.values()]
        return [each.tolist() for each in (*model.parameters(), *moments)], state.batch

    model, optimizer = script.set_up(seed=rank)
    train()
    state = hvd.elastic.TorchState(model, optimizer, batch=rank)
    of_root = hvd.broadcast_object(values())
    state.sync()
    assert values() == of_root
    for _ in range(2):
        train()
        state.batch += 1
        state.restore()
        assert values() == of_root


@on_ranks("torch_pair")
def test_news_of_hosts_interrupts_all_ranks_at_their_next_commit(rank):
    state = hvd.elastic.TorchState()
    for news, skip_sync in (1, True), (2, False), (3, False):
        if rank == 1:
            state.on_hosts_updated(0, news)
        with pytest.raises(HostsUpdatedInterrupt) as interrupt:
            state.commit()
        assert interrupt.value.skip_sync == skip_sync
        state.commit()


@on_ranks("torch_pair")
def test_a_registered_handler_keeps_its_type_and_an_assignment_saves(rank):
    class Copying(StateHandler):
        def save(self):
            self.saved = list(self.value)

        def restore(self):
            self.value[:] = self.saved

    usual = get_handler_registry()
    set_handler_registry([(list, Copying), *usual])
    state = hvd.elastic.TorchState(losses=[1])
    set_handler_registry(usual)
    state.losses = [2]
    state.losses.append(3)
    state.restore()
    assert state.losses == [2]


@pytest.mark.full
def test_the_example_learns_although_rank_0_is_killed(tmp_path):
    example = ROOT / "examples/fashion_mnist_elastic.py", "--epochs=2"
    with ElasticJob(tmp_path, "-np 3 --min-np 2", *example) as job:
        job.until(lambda: "epoch 1 on 3 ranks" in job.output())
        workers = psutil.Process(job.process.pid).children(recursive=True)
        next(w for w in workers if w.environ().get("HOROVOD_LOCAL_RANK") == "0").kill()
        assert job.wait() == 0
        assert "epoch 2 on 2 ranks" in job.output()
        assert float(job.output().split()[-1]) > 0.86
