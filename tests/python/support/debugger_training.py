"""Real training on Fashion-MNIST under the debugger. Its arguments plant faults."""

import contextlib
import functools

import smdebug.pytorch as smd
import torch
from smdebug import modes
from torch import nn, optim

from ringfuse.cnn import load_fashion_mnist


@functools.cache
def data():
    images, labels, test_images, test_labels = map(torch.tensor, load_fashion_mnist())
    return images[:, None], labels.long(), test_images[:1000, None], test_labels[:1000].long()


def standardised(images):
    return (images / 255 - 0.286) / 0.353


def perceptron(activation=nn.ReLU, depth=2, edit=lambda layer: None):
    layers = [nn.Linear(32 if index else 196, 32) for index in range(depth)]
    with torch.no_grad():
        for layer in layers:
            edit(layer)
    hidden = (part for layer in layers for part in (layer, activation()))
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), *hidden, nn.Linear(32, 10))


def convolutional():
    features = nn.Conv2d(1, 8, 5, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    head = nn.Linear(512, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 32), nn.Tanh()
    return nn.Sequential(*features, *head, nn.Linear(32, 10))


def train(
    folder,
    make_model=perceptron,
    make_optimizer=optim.Adam,
    *,
    seed=0,
    steps=60,
    batch=64,
    save_interval=10,
    evaluate_every=None,
    rows=lambda labels: torch.arange(len(labels)),
    prepare=standardised,
    relabel=lambda labels: labels,
    before_step=lambda step, optimizer: None,
):
    torch.manual_seed(seed)
    images, labels, test_images, test_labels = data()
    model, criterion, pool = make_model(), nn.CrossEntropyLoss(), rows(labels)
    optimizer = make_optimizer(model.parameters())
    by_mode = {modes.EVAL: smd.SaveConfigMode(save_interval=10_000)}
    hook = smd.Hook(folder, save_all=True, save_config=smd.SaveConfig(by_mode, save_interval))
    hook.get_collection("classes").include(["^labels$", "^predictions$"])
    hook.get_collection("classes").save_config = smd.SaveConfig(save_interval=1)
    hook.register_module(model)
    hook.register_loss(criterion)
    with contextlib.closing(hook):
        for step in range(steps):
            before_step(step, optimizer)
            hook.set_mode(modes.TRAIN)
            chosen = pool[torch.randint(len(pool), [batch])]
            optimizer.zero_grad()
            criterion(model.train()(prepare(images[chosen])), relabel(labels[chosen])).backward()
            optimizer.step()
            if evaluate_every and (step + 1) % evaluate_every == 0:
                hook.set_mode(modes.EVAL)
                for some, truth in zip(test_images.split(100), test_labels.split(100)):
                    criterion(model.eval()(prepare(some)), relabel(truth))
    return folder
