"""Divides what is left of an epoch among the ranks that there are now."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

import ringfuse as rf


class ElasticSampler(Sampler[int]):
    """Call `record_batch` after each step, and `set_epoch` at the end of each epoch."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch from its beginning."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts a batch of that size on each rank as done."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch: int = state_dict["epoch"]
        self.processed_num: int = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals the samples that are not done."""
        self.num_replicas, self.rank = rf.size(), rf.rank()
        self._skipped = self.processed_num
        self.num_samples = -(-max(0, len(self.dataset) - self._skipped) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        padded = itertools.cycle(order[self._skipped :])
        return itertools.islice(padded, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
