"""Trains through `horovod.torch.elastic`, and reports the samples of each step.

Its argument, if it has one, is the device.
"""

import os
import signal
import sys
import time

import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader

from elastic_events import note

SAMPLES, BATCH, EPOCHS = 103, 2, 2
DEATH_AT, WAIT_AT = 3, 7


def set_up(seed, device="cpu"):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.to(device).double().parameters(), 0.01)
    return model, optimizer


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)


def loss_of(model, samples):
    features = torch.sin(torch.outer(samples.double(), torch.tensor([1.0, 2.0, 3.0]).double()))
    features = features.to(model[0].weight.device)
    return (model(features)[:, 0] - features.sum(1)).square().mean()


@hvd.elastic.run
def train(state, loader):
    while state.epoch < EPOCHS:
        for index, samples in enumerate(loader):
            state.optimizer.zero_grad()
            loss = loss_of(state.model, samples)
            if (state.step, hvd.rank(), hvd.size()) == (DEATH_AT + 1, 0, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            while state.step == WAIT_AT + 1 and hvd.size() < 3:  # Until a new rank has come.
                time.sleep(0.02)
                state.check_host_updates()
            loss.backward()
            state.optimizer.step()
            state.scheduler.step()
            state.step += 1
            state.sampler.record_batch(index, BATCH)
            note("step", step=state.step, epoch=state.epoch, samples=samples.tolist())
            if state.step % DEATH_AT == 0:
                state.commit()
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)
        state.commit()
    note("end", weights=torch.nn.utils.parameters_to_vector(state.model.parameters()).tolist())


if __name__ == "__main__":
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # The ranks share a GPU.
    hvd.init()
    model, optimizer = set_up(hvd.rank(), *sys.argv[1:])
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES), seed=5)
    kept = {"sampler": sampler, "scheduler": schedule(optimizer), "epoch": 0, "step": 0}
    train(
        hvd.elastic.TorchState(model, optimizer, **kept),
        DataLoader(range(SAMPLES), BATCH, sampler=sampler),
    )
