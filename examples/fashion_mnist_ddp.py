"""Trains a CNN on Fashion-MNIST, with stock DDP on the ringfuse back end.

torchrun --nproc-per-node 2 fashion_mnist_ddp.py
mpirun -np 2 python fashion_mnist_ddp.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ringfuse.torch  # noqa: F401 - registers the back end
from ringfuse.cnn import load_fashion_mnist


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a CNN on Fashion-MNIST.")
    parser.add_argument("--data", help="the directory of the IDX files (default: Debian's)")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser.parse_args()


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.GroupNorm(4, outputs), nn.ReLU())

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 5 * 5, 10))


def scaled(images: torch.Tensor, device: str) -> torch.Tensor:
    return images.to(device).unsqueeze(1) / 255


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, device: str) -> float:
    """Each rank tests its share. Adding counts stays exact where the shares are uneven."""
    model.eval()
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    correct = torch.zeros((), dtype=torch.int64, device=device)
    for some, truth in zip(images[mine].split(500), labels[mine].split(500)):
        correct += (model(scaled(some, device)).argmax(1) == truth.to(device)).sum()
    dist.all_reduce(correct)
    return correct.item() / len(labels)


def main() -> None:
    args = parse_arguments()
    dist.init_process_group("ringfuse")
    if args.device == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    torch.manual_seed(dist.get_rank())

    arrays = load_fashion_mnist(args.data)
    images, labels, test_images, test_labels = (torch.tensor(a[: args.limit]) for a in arrays)
    dataset = TensorDataset(images, labels.long())
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, args.batch_size, sampler=sampler)

    model = DistributedDataParallel(make_model().to(args.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)

    for epoch in range(args.epochs):
        model.train()
        sampler.set_epoch(epoch)
        for some, truth in loader:
            optimizer.zero_grad()
            scores = model(scaled(some, args.device))
            nn.functional.cross_entropy(scores, truth.to(args.device)).backward()
            optimizer.step()
        score = accuracy(model.module, test_images, test_labels, args.device)
        if dist.get_rank() == 0:
            ranks = dist.get_world_size()
            print(f"epoch {epoch + 1} on {ranks} ranks: test accuracy {score:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
