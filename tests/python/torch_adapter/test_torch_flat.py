"""What a script may do with gradients that lie in a GPU's flat buckets."""

from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from adapter_support import small_buckets
from jobs import on_ranks
from ringfuse.torch._buckets import Slot, fill_buckets
from torch_support import OneProcess, OneRank, flat_buckets, fresh, mlp


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


def expected_gradients(step):
    model = mlp()
    OneProcess().loss(model, step).backward()
    return gradients_of(model)


def passes(model, optimizer, clear):
    """Yields after each. The weights stay as they are."""
    for step in range(4):
        clear()
        with small_buckets(), flat_buckets():
            OneRank().loss(model, step).backward()
            optimizer.synchronize()
        yield step


@on_ranks("torch_pair")
def test_gradients_that_are_put_aside_keep_their_values(rank):
    model, optimizer = fresh(OneRank())
    kept = [gradients_of(model) for _ in passes(model, optimizer, optimizer.zero_grad)]
    assert_close(kept, list(map(expected_gradients, range(4))))
    # In torch 2.1 autograd still holds the gradient whose hook starts a bucket, so that one stays.
    storages = {gradient.untyped_storage().data_ptr() for gradient in kept[-1]}
    assert len(storages) == (3 if torch.__version__ < "2.2" else 2)
    for gradient in kept[-1]:
        gradient.detach_()  # Old optimizers do this, which a view refuses.


@pytest.mark.parametrize("made", ["before the wrapping", "as views of the script's buffer"])
@on_ranks("torch_pair")
def test_gradients_that_something_else_points_to_stay_where_they_are(rank, made):
    model = mlp()
    buffer = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    parts = buffer.split([parameter.numel() for parameter in model.parameters()])
    if made == "before the wrapping":
        OneRank().loss(model, 0).backward()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    if made != "before the wrapping":
        for parameter, part in zip(model.parameters(), parts):
            parameter.grad = part.view_as(parameter)
    addresses = [gradient.data_ptr() for gradient in gradients_of(model)]
    for step in passes(model, optimizer, lambda: optimizer.zero_grad(set_to_none=False)):
        assert_close(gradients_of(model), expected_gradients(step))
        assert [gradient.data_ptr() for gradient in gradients_of(model)] == addresses


@on_ranks("torch_pair")
def test_an_edit_in_flight_is_still_an_error(rank):
    model, optimizer = fresh(OneRank())
    steps = passes(model, optimizer, optimizer.zero_grad)
    next(steps), next(steps)
    model[0].bias.register_hook(lambda own: (model[4].bias.grad.zero_(), own)[1])
    with pytest.raises(ValueError, match=r"4\.bias was changed while"):
        next(steps)


@on_ranks("torch_pair")
def test_a_gradient_that_the_script_has_seen_never_moves(rank):
    """A captured CUDA graph would go on reading the old address."""
    model, optimizer = fresh(OneRank())
    addresses = {}
    for frozen in True, False:  # The second round has a new plan.
        model[2].requires_grad_(not frozen)
        for step in passes(model, optimizer, lambda: optimizer.zero_grad(set_to_none=False)):
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    address = parameter.grad.data_ptr()
                    assert addresses.setdefault(name, address) == address, name
            if not frozen:
                assert_close(gradients_of(model), expected_gradients(step))


@pytest.mark.parametrize(("width", "layers"), [(64, 2), (512, 8), (1024, 12)])
def test_a_transformers_buckets_are_ddps(width, layers):
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 8, device="meta") for _ in range(layers))
    )
    parameters = list(model.parameters())[::-1]
    limits = [distributed._DEFAULT_FIRST_BUCKET_BYTES, 25 << 20]
    wanted, _ = distributed._compute_bucket_assignment_by_size(parameters, limits)
    slots = [Slot(str(place), parameter) for place, parameter in enumerate(parameters)]
    with flat_buckets():
        buckets = fill_buckets(slots, "", mock.Mock(compression=hvd.Compression.none))
    assert [[int(slot.name) for slot in bucket.slots] for bucket in buckets] == wanted
