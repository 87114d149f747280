"""NonFiniteSource and ReplicaDivergence, on real ranks, at steps that are not saved."""

import contextlib
import functools
import math

import pytest

from debugger_support import verdicts

RULES = "NonFiniteSource", "ReplicaDivergence"


def train_torch(folder, fault, wrapper, rank):
    import horovod.torch as hvd
    import smdebug.pytorch as smd
    import torch

    from torch_support import DEVICE, batch, mlp

    model = mlp(dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    *_, middle, _, last, _ = model.parameters()
    scaler = torch.amp.GradScaler(DEVICE, enabled=fault == "overflow")
    with contextlib.closing(smd.Hook(folder)) as hook:
        hook.register_module(model)
        for step in range(101):
            is_struck = (rank, step) == (1, 7)
            optimizer.zero_grad()
            loss = model(batch(rank, step, dtype=torch.float32)).square().mean()
            if is_struck and fault in ("nan", "overflow"):
                loss = loss + math.inf * middle.sum()
            scaler.scale(loss).backward()
            with contextlib.ExitStack() as stack:
                if wrapper != "ddp":
                    optimizer.synchronize()
                    stack.enter_context(optimizer.skip_synchronize())
                scaler.step(optimizer)
            scaler.update()
            if is_struck and fault == "drift":
                last.data[0, 0] += 1e-4


def train_keras(folder, fault, rank):
    import horovod.tensorflow.keras as hvd
    import numpy as np
    import smdebug.tensorflow as smd

    from keras_support import fit, sgd, small_model

    model, inputs = small_model(), np.random.default_rng(rank).normal(size=(9, 3))
    if rank == 1 and fault == "nan":
        inputs[7, 0] = math.nan
    if rank == 1 and fault == "drift":  # As if the script had no broadcast.
        model.set_weights(small_model(1).get_weights())
    with contextlib.closing(smd.KerasHook(folder)) as hook:
        fit(model, hvd.DistributedOptimizer(sgd()), (inputs, np.ones((9, 2))), 1, [hook])


def findings(folder):
    found = verdicts(folder)
    assert all(found[rule]["status"] != "Error" for rule in RULES), found
    places = {rule: [found[rule][key] for key in ("rank", "step", "tensor")] for rule in RULES}
    return {rule: place for rule, place in places.items() if found[rule]["status"] == "IssuesFound"}


@pytest.mark.parametrize(("job", "wrapper"), [("torch_trio", "horovod"), ("torchrun_pair", "ddp")])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, {}),
        ("overflow", {}),  # The loss scaler skips that step.
        ("nan", {"NonFiniteSource": [1, 7, "gradient/Sequential_2.weight"]}),
        ("drift", {"ReplicaDivergence": [1, 100, "Sequential_4.weight"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pytorch(request, tmp_path, job, wrapper, fault, expected):
    request.getfixturevalue(job).run(functools.partial(train_torch, tmp_path, fault, wrapper))
    assert findings(tmp_path) == expected


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, {}), ("nan", {"NonFiniteSource": [1, 7]}), ("drift", {"ReplicaDivergence": [1, 2]})],
    ids=["healthy", "nan", "drift"],
)
def test_keras(tf_keras_job, tmp_path, fault, expected):
    tf_keras_job.run(functools.partial(train_keras, tmp_path, fault))
    found = findings(tmp_path)
    assert {rule: place[:2] for rule, place in found.items()} == expected
    assert all("dense" in place[2] for place in found.values())
