"""`restore` gives the values of the last commit, however the script has changed them since."""

import horovod.torch as hvd
import numpy as np
import torch

from jobs import on_ranks
from ringfuse.elastic import ObjectState


@on_ranks("torch_pair")
def test_values_that_are_changed_in_place_go_back_as_often_as_needed(rank):
    class Meter:
        total = 0

    loss = torch.ones(2, requires_grad=True) * 2  # `copy.deepcopy` refuses it.
    state = ObjectState(w=np.zeros(2), seen=[{"loss": loss}], meter=Meter())
    state.w += 1
    state.commit()
    for _ in range(2):
        state.w += 1
        state.seen[0]["loss"].detach().zero_()
        state.seen.append(None)
        state.meter.total += 1
        state.restore()
        assert state.w.tolist() == [1, 1]
        assert [each["loss"].tolist() for each in state.seen] == [[2, 2]]
        assert (type(state.meter), state.meter.total) == (Meter, 0)


@on_ranks("torch_pair")
def test_what_the_root_has_set_before_a_sync_reaches_all(rank):
    state = ObjectState(epoch=0, history=[])
    if rank == 0:
        state.epoch = 5
        state.history.append("from a checkpoint")
    state.sync()
    state.history.clear()
    state.restore()
    assert (state.epoch, state.history) == (5, ["from a checkpoint"])


@on_ranks("torch_pair")
def test_what_others_refer_to_is_restored_in_place(rank):
    class Counter:
        def __init__(self):
            self.count = rank

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    model, counter = torch.nn.Sequential(torch.nn.LazyLinear(1)), Counter()
    scale = torch.nn.Parameter(torch.tensor(1.0 + rank))
    optimizer = torch.optim.SGD([scale], 1)
    helper = {"optimizer": optimizer, "layer": model[0]}
    state = hvd.elastic.TorchState(model, optimizer, scale=scale, counter=counter, helper=helper)
    state.sync()
    model(torch.ones(2))
    scale.detach().add_(5)
    counter.count += 5
    state.restore()
    assert (scale.item(), counter.count) == (1, 0)
    assert state.helper["optimizer"] is optimizer
    assert state.helper["layer"] is model[0]


@on_ranks("torch_pair")
def test_so_is_whatever_the_optimizer_trains(rank):
    net, leaf = torch.nn.BatchNorm1d(1), torch.full([1], 1.0 + rank, requires_grad=True)
    optimizer = torch.optim.SGD([*net.parameters(), leaf], 1)
    state = hvd.elastic.TorchState(
        optimizer=optimizer, nets=[net], leaf=leaf, mean=net.running_mean
    )
    state.sync()
    (net(torch.ones(2, 1)).sum() + leaf.sum()).backward()
    optimizer.step()
    state.restore()
    assert [leaf.item(), net.bias.item(), net.running_mean.item()] == [1, 0, 0]
    assert state.nets[0] is net
    assert state.leaf is leaf
    assert state.mean is net.running_mean
