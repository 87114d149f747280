"""Trains the CNN of fashion_mnist_horovod.py, and goes on when a rank dies or comes.

horovodrun -np 3 --min-np 1 --blacklist-cooldown-range 5 60 python fashion_mnist_elastic.py
"""

import horovod.torch as hvd
import torch
from fashion_mnist_horovod import accuracy, make_model, parse_arguments, scaled
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ringfuse.cnn import load_fashion_mnist


def main() -> None:
    args = parse_arguments()
    hvd.init()
    if args.device == "cuda":
        torch.cuda.set_device(hvd.local_rank())

    arrays = load_fashion_mnist(args.data)
    images, labels, test_images, test_labels = (torch.tensor(a[: args.limit]) for a in arrays)
    dataset = TensorDataset(images, labels.long())
    sampler = hvd.elastic.ElasticSampler(dataset)
    loader = DataLoader(dataset, args.batch_size, sampler=sampler)

    model = make_model().to(args.device)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), lr=args.lr),
        named_parameters=model.named_parameters(),
        compression=getattr(hvd.Compression, args.compression),
    )

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while sampler.epoch < args.epochs:
            model.train()
            for index, (some, truth) in enumerate(loader):
                optimizer.zero_grad()
                scores = model(scaled(some, args.device))
                nn.functional.cross_entropy(scores, truth.to(args.device)).backward()
                optimizer.step()
                sampler.record_batch(index, args.batch_size)
                state.commit()
            score = accuracy(model, test_images, test_labels, args.device)
            sampler.set_epoch(sampler.epoch + 1)
            if hvd.rank() == 0:
                print(f"epoch {sampler.epoch} on {hvd.size()} ranks: test accuracy {score:.4f}")
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, sampler=sampler))


if __name__ == "__main__":
    main()
