"""The data that the reference model trains on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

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


def as_images(images: ArrayLike) -> NDArray[np.uint8]:
    array = np.asarray(images)
    if array.dtype != np.uint8 or array.shape[1:] != IMAGE_SHAPE:
        raise ValueError(
            f"images must be uint8 of shape (N, 28, 28), not {array.dtype} of shape {array.shape}"
        )
    return array


def as_labels(labels: ArrayLike) -> NDArray[np.uint8]:
    array = np.asarray(labels)
    if array.dtype.kind not in "iu" or array.ndim != 1 or ((array < 0) | (array >= CLASSES)).any():
        raise ValueError("labels must be a row of integers from 0 to 9")
    return array.astype(np.uint8)


def check_split(
    images: ArrayLike, labels: ArrayLike, images_name: object, labels_name: object
) -> None:
    counts, values = (len(as_images(images)), np.size(labels)), np.asarray(labels)
    if counts[0] != counts[1]:
        raise ValueError(
            f"{images_name} has {counts[0]} images, but {labels_name} has {counts[1]} labels"
        )
    if counts[0] == 0:
        raise ValueError(f"{images_name} has no images")
    if values.max() >= CLASSES:
        raise ValueError(f"{labels_name} has the label {values.max()}; labels go from 0 to 9")
    as_labels(labels)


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
    check_split(images, labels, images_path, labels_path)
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
