"""Reads IDX files of bytes, gzipped or not."""

from __future__ import annotations

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

LARGEST_BYTES = 4 << 30

_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"


def read_idx(path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Any number of items of `item_shape`. Anything else is a `ValueError` that names the file."""
    with path.open("rb") as file:
        try:
            # By content: a browser may unpack a download and keep its name.
            return _read(gzip.open(file) if file.peek().startswith(_GZIP) else file, item_shape)
        except EOFError as error:
            raise ValueError(f"{path} is truncated: {error}") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None


def _read_exactly(file: io.BufferedIOBase, size: int, what: str) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError(f"it has {len(data)} of the {size} bytes of its {what}")
    return data


def _read(file: io.BufferedIOBase, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    magic = _read_exactly(file, 4, "header")
    if not magic.startswith(_UNSIGNED_BYTES):
        raise ValueError(f"is not an IDX file of bytes: it starts with {magic!r}")
    shape = struct.unpack(f">{magic[3]}I", _read_exactly(file, 4 * magic[3], "shape"))
    if not shape or shape[1:] != item_shape:
        wanted = ", ".join(["N", *map(str, item_shape)])
        raise ValueError(f"holds an array of shape {list(shape)}, where [{wanted}] is needed")
    size = math.prod(shape)
    if size > LARGEST_BYTES:
        raise ValueError(f"claims {size} bytes of data, and the limit is {LARGEST_BYTES}")
    data = _read_exactly(file, size, "data")
    if file.read(1):
        raise ValueError(f"goes on past the {shape[0]} items that its header declares")
    return np.frombuffer(data, np.uint8).reshape(shape)
