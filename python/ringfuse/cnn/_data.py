"""The data that the reference model trains on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._idx import read_idx

IMAGE_SHAPE = (28, 28)
CLASSES = 10
DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


class Dataset(NamedTuple):
    """Images are uint8 of shape (N, 28, 28), and labels uint8 from 0 to 9."""

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.uint8]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.uint8]


def _find(directory: Path, name: str) -> Path:
    # Archive tools restore the name inside the gzip file, which may have a dot before "idx".
    for path in sorted(directory.iterdir()):
        if path.name.lower().removesuffix(".gz").replace(".", "-") == name and path.is_file():
            return path
    raise FileNotFoundError(f"{directory} has neither {name} nor {name}.gz")


def _read_split(directory: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images_path = _find(directory, f"{split}-images-idx3-ubyte")
    labels_path = _find(directory, f"{split}-labels-idx1-ubyte")
    images, labels = read_idx(images_path, IMAGE_SHAPE), read_idx(labels_path, ())
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
        )
    if len(images) == 0:
        raise ValueError(f"{images_path} has no images")
    if labels.max() >= CLASSES:
        raise ValueError(f"{labels_path} has the label {labels.max()}; labels go from 0 to 9")
    return images, labels


def load_fashion_mnist(directory: str | os.PathLike[str] | None = None) -> Dataset:
    """Reads Fashion-MNIST (by Zalando Research), or any four IDX files with its names and shapes.

    The default directory is that of Debian's `dataset-fashion-mnist`.
    """
    if directory is None and not DEBIAN_DIRECTORY.is_dir():
        raise FileNotFoundError(
            f"Fashion-MNIST is not in {DEBIAN_DIRECTORY}. Install the dataset-fashion-mnist "
            "package, or give the directory that holds its four IDX files (--data DIR)."
        )
    path = DEBIAN_DIRECTORY if directory is None else Path(directory)
    return Dataset(*_read_split(path, "train"), *_read_split(path, "t10k"))


def synthetic_dataset(train_size: int = 6400, test_size: int = 1000) -> Dataset:
    """A random pattern of blocks for each class, under noise. The same on every call."""
    random = np.random.default_rng(0)
    patterns = np.kron(random.integers(0, 2, (CLASSES, 7, 7)), np.full((4, 4), 96)).astype(np.uint8)
    labels = random.integers(0, CLASSES, train_size + test_size, np.uint8)
    images = patterns[labels] + random.integers(0, 160, (len(labels), *IMAGE_SHAPE), np.uint8)
    return Dataset(
        images[:train_size], labels[:train_size], images[train_size:], labels[train_size:]
    )
