"""IDX files as people have them."""

import gzip
import struct

import numpy as np
import pytest

from jobs import RINGFUSE, run
from ringfuse import cnn

NAMES = [f"{s}-{k}-ubyte" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]
DATA = cnn.synthetic_dataset(5, 3)


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


def write_dataset(directory, rename=str, encode=bytes):
    for name, array in zip(NAMES, DATA):
        (directory / rename(name)).write_bytes(encode(idx(array)))


@pytest.mark.parametrize(
    ("rename", "encode"),
    [
        (str, bytes),
        (lambda name: name + ".gz", gzip.compress),
        (lambda name: name + ".gz", bytes),
        (str, gzip.compress),
        (lambda name: name.upper().replace("-IDX", ".IDX"), bytes),
    ],
)
def test_files_load_gzipped_or_not_whatever_their_names_say(tmp_path, rename, encode):
    write_dataset(tmp_path, rename, encode)
    for loaded, written in zip(cnn.load_fashion_mnist(tmp_path), DATA):
        np.testing.assert_array_equal(loaded, written, strict=True)


IMAGES = idx(DATA.train_images)
BAD_FILES = {
    "empty": (0, b"", "truncated"),
    "cut": (0, IMAGES[:-1], "truncated: it has 3919 of the 3920 bytes"),
    "cut gzip": (0, gzip.compress(IMAGES)[:-30], "truncated"),
    "bad checksum": (0, gzip.compress(IMAGES)[:-8] + bytes(8), "damaged"),
    "too long": (0, IMAGES + b"\n", "goes on past the 5 items"),
    "web page": (0, b"<!DOCTYPE html>", "not an IDX file"),
    "labels for images": (0, idx(DATA.train_labels), r"shape \[5\], where \[N, 28, 28\]"),
    "other size": (2, idx(np.zeros((3, 32, 32), "u1")), r"shape \[3, 32, 32\]"),
    "huge": (0, IMAGES[:4] + b"\xff" * 4 + IMAGES[8:], "the limit is"),
    "too few labels": (1, idx(DATA.train_labels[:4]), "has 5 images, but .* has 4 labels"),
    "bad label": (3, idx(np.array([0, 10, 1], "u1")), "the label 10"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, case):
    which, content, cause = BAD_FILES[case]
    write_dataset(tmp_path)
    (tmp_path / NAMES[which]).write_bytes(content)
    with pytest.raises(ValueError, match=cause) as caught:
        cnn.load_fashion_mnist(tmp_path)
    assert str(tmp_path / NAMES[which]) in str(caught.value)


def test_the_command_names_a_missing_file(tmp_path):
    finished = run(RINGFUSE, "cnn", "--data", tmp_path)
    assert finished.returncode == 1
    assert finished.stderr == f"ringfuse cnn: {tmp_path} has neither {NAMES[0]} nor {NAMES[0]}.gz\n"


def test_fashion_mnist_has_its_published_counts():
    data = cnn.load_fashion_mnist()
    assert np.bincount(data.train_labels).tolist() == [6000] * 10
    assert np.bincount(data.test_labels).tolist() == [1000] * 10
