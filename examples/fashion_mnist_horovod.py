"""Trains a CNN on Fashion-MNIST, in Horovod's style.

horovodrun -np 2 python fashion_mnist_horovod.py
"""

import argparse

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ringfuse.cnn import load_fashion_mnist


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST.")
    parser.add_argument("--data", help="the directory of the IDX files (default: Debian's)")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--compression", choices=["none", "fp16", "bf16"], default="none")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser.parse_args()


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), hvd.SyncBatchNorm(outputs), nn.ReLU())

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 5 * 5, 10))


def scaled(images: torch.Tensor, device: str) -> torch.Tensor:
    return images.to(device).unsqueeze(1) / 255


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, device: str) -> float:
    """Each rank tests its share. Adding counts stays exact where the shares are uneven."""
    model.eval()
    mine = slice(hvd.rank(), None, hvd.size())
    correct = torch.zeros((), dtype=torch.int64, device=device)
    for some, truth in zip(images[mine].split(500), labels[mine].split(500)):
        correct += (model(scaled(some, device)).argmax(1) == truth.to(device)).sum()
    return hvd.allreduce(correct, op=hvd.Sum, name="correct").item() / len(labels)


def main() -> None:
    args = parse_arguments()
    hvd.init()
    if args.device == "cuda":
        torch.cuda.set_device(hvd.local_rank())
    torch.manual_seed(hvd.rank())

    arrays = load_fashion_mnist(args.data)
    images, labels, test_images, test_labels = (torch.tensor(a[: args.limit]) for a in arrays)
    dataset = TensorDataset(images, labels.long())
    sampler = DistributedSampler(dataset, num_replicas=hvd.size(), rank=hvd.rank())
    loader = DataLoader(dataset, args.batch_size, sampler=sampler)

    model = make_model().to(args.device)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), lr=args.lr),
        named_parameters=model.named_parameters(),
        compression=getattr(hvd.Compression, args.compression),
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(args.epochs):
        model.train()
        sampler.set_epoch(epoch)
        for some, truth in loader:
            optimizer.zero_grad()
            scores = model(scaled(some, args.device))
            nn.functional.cross_entropy(scores, truth.to(args.device)).backward()
            optimizer.step()
        score = accuracy(model, test_images, test_labels, args.device)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1} on {hvd.size()} ranks: test accuracy {score:.4f}", flush=True)


if __name__ == "__main__":
    main()
