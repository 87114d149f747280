"""The reference model, against PyTorch and against itself on other numbers of ranks."""

import json
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from jobs import RINGFUSE, TESTS, Job, run, succeed
from ringfuse import cnn


@pytest.fixture(scope="module")
def fashion():
    return cnn.load_fashion_mnist()


def twin_of(model):
    """The same model and weights in PyTorch, in float64."""
    twin = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    ).double()
    twin.load_state_dict(dict(zip(twin.state_dict(), map(torch.tensor, model.parameters.values()))))
    return twin


def twin_backward(twin, images, labels):
    logits = twin(torch.tensor(images[:, None]).double() / 255)
    loss = nn.functional.cross_entropy(logits, torch.tensor(labels).long())
    twin.zero_grad()
    loss.backward()
    return logits.detach().numpy(), loss.item()


def check_gradients(count):
    data, model = cnn.load_fashion_mnist(), cnn.Model(8, seed=3)
    for name, parameter in model.parameters.items():
        if name.endswith("bias"):  # On the black background, positive biases make pooling tie.
            parameter[:] = np.random.default_rng(0).normal(0, 0.1, parameter.shape)
    twin = twin_of(model)
    model.compute_gradients(data.test_images[:8], data.test_labels[:8])  # Must leave no trace.
    images, labels = data.train_images[:count], data.train_labels[:count]
    logits, loss = twin_backward(twin, images, labels)
    assert model.compute_gradients(images, labels) == pytest.approx(loss, rel=1e-5)
    for (name, ours), theirs in zip(model.gradients.items(), twin.parameters()):
        assert_allclose(ours, theirs.grad, atol=1e-5 * theirs.grad.abs().max().item(), err_msg=name)
    assert_allclose(model.predict(np.tile(images, (3, 1, 1))), np.tile(logits, (3, 1)), atol=1e-4)


@pytest.mark.parametrize("count", [8, 5])
def test_gradients_match_pytorch(count):
    check_gradients(count)


@pytest.mark.full
def test_gradients_match_with_other_kernels_and_threads():
    program = "import test_cnn; test_cnn.check_gradients(8)"
    succeed(
        sys.executable,
        "-c",
        program,
        cwd=TESTS / "cnn",
        PYTHONPATH=str(TESTS / "support"),
        DNNL_MAX_CPU_ISA="SSE41",
        OMP_NUM_THREADS="3",
    )


def test_training_steps_match_pytorchs_sgd(pair, fashion):
    batches = [
        (fashion.train_images[i : i + 7], fashion.train_labels[i : i + 7]) for i in (0, 7, 14)
    ]

    def case(rank):
        model = cnn.Model(4)
        for images, labels in batches:
            model.train_step(images[rank::2], labels[rank::2], 7, learning_rate=0.01, momentum=0.8)
        return model.parameters

    twin = twin_of(cnn.Model(1))
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.01, momentum=0.8)
    for batch in batches:
        twin_backward(twin, *batch)
        optimizer.step()
    for parameters in pair.run(case):
        for ours, theirs in zip(parameters.values(), twin.parameters()):
            assert_allclose(ours, theirs.detach(), atol=2e-6)


def test_one_two_and_three_ranks_agree_to_rounding(fashion):
    few = cnn.Dataset(*(array[:200] for array in fashion))
    weights = []
    for hosts in ("a", "aa", "aaa", "abc"):
        with Job(hosts) as job:
            replicas = job.run(
                lambda _: np.concatenate(
                    [p.ravel() for p in cnn.train(few, 1, batch_size=50).model.parameters.values()]
                )
            )
        assert len({replica.tobytes() for replica in replicas}) == 1
        weights.append(replicas[0])
    start = np.concatenate([p.ravel() for p in cnn.Model(1).parameters.values()])
    for other in weights[1:]:
        assert np.linalg.norm(other - weights[0]) < 1e-4 * np.linalg.norm(weights[0] - start)


def report_of(*arguments, **options):
    return json.loads(succeed(RINGFUSE, "cnn", "--json", *arguments, **options).splitlines()[-1])


@pytest.mark.quick_only("2-auto")
@pytest.mark.parametrize(("ranks", "algorithm"), [(2, "auto"), (3, "ring")])
def test_one_seed_gives_the_same_weights_bit_for_bit(ranks, algorithm):
    first, again, other = (
        report_of("--synthetic", "--epochs=1", seed, ranks=ranks, RINGFUSE_ALGORITHM=algorithm)
        for seed in ("--seed=1", "--seed=1", "--seed=2")
    )
    assert first["weights_sha256"] == again["weights_sha256"] != other["weights_sha256"]
    assert first["accuracy"] > 0.95
    assert first["images_per_second"] > 0


@pytest.mark.full
def test_the_defaults_reach_ninety_percent():
    assert report_of(ranks=2, timeout=1800)["accuracy"] >= 0.9


@pytest.mark.quick_only("--seed=-1-seed is -1")
@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--epochs=0", "epochs is 0"),
        ("--batch-size=1", "must be from 2 (the number of ranks)"),
        ("--batch-size=99999", "the number of training images"),
        ("--seed=-1", "seed is -1"),
    ],
)
def test_bad_options_name_their_cause(argument, cause):
    finished = run(RINGFUSE, "cnn", "--synthetic", argument, ranks=2)
    assert finished.returncode != 0
    assert cause in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test_labels": np.zeros(1, "u1")}, "test_images has 9 images, but test_labels has 1"),
        ({"train_images": np.zeros((9, 28, 28))}, "must be uint8"),
        ({"train_labels": np.full(9, -1)}, "from 0 to 9"),
    ],
)
def test_a_bad_dataset_is_refused_before_training(pair, changes, cause):
    dataset = cnn.synthetic_dataset(9, 9)._replace(**changes)

    def case(_):
        with pytest.raises(ValueError, match=cause):
            cnn.train(dataset, batch_size=4)

    pair.run(case)
