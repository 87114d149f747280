"""Divides tensors into buckets, which each travel as one operation. All adapters share this."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Callable, TypeVar

from .._comm.world import local_size, size

BUCKET_BYTES = 16 << 20
_SMALL_BUCKET_BYTES = 2 << 20
_LAST_BUCKET_BYTES = 512 << 10
_BUCKETS_BETWEEN_HOSTS = 16
_TAPER = 10
# DDP's sizes. A GPU's links are quick, so the host's time for each bucket counts for more.
GPU_BUCKET_BYTES = 25 << 20
_FIRST_BUCKET_BYTES = 1 << 20

_Item = TypeVar("_Item")


def _bucket_bytes(total: int, left: int, quantized: bool) -> int:
    """Between hosts they are smaller, since the network is idle until the first is full.

    They shrink with the bytes that are `left`, since nothing hides the transfer of the last ones.
    Quantized, they leave the link time to spare, and the processor's time for each counts for more.
    """
    if local_size() == size():
        return BUCKET_BYTES
    usual = max(_SMALL_BUCKET_BYTES, total // _BUCKETS_BETWEEN_HOSTS)
    tapered = min(usual, max(_LAST_BUCKET_BYTES, left // _TAPER))
    return min(BUCKET_BYTES, 2 * tapered if quantized else tapered)


def divide(
    items: Sequence[_Item],
    bytes_of: Callable[[_Item], int],
    device_of: Callable[[_Item], Hashable],
    limit: int | None = None,
    quantized: bool = False,
    starts_small: bool = False,
) -> list[list[_Item]]:
    """Fills buckets in order, each from one device, until they hold `limit` bytes or more.

    An item that fills one by itself does not hold up those before it, if they are worth a transfer.
    If it `starts_small`, the first bucket is smaller, so that a slow link starts early.
    """
    total = left = sum(map(bytes_of, items))
    buckets: list[list[_Item]] = []
    filling: dict[Hashable, tuple[list[_Item], int]] = {}
    for item in items:
        device, its_bytes = device_of(item), bytes_of(item)
        bucket, filled = filling.get(device, ([], 0))
        full = limit or _bucket_bytes(total, left, quantized)
        if starts_small and buckets and bucket is buckets[0]:
            full = min(full, _FIRST_BUCKET_BYTES)
        if not bucket or filled >= full or (its_bytes >= full and filled >= _LAST_BUCKET_BYTES):
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(item)
        filling[device] = bucket, filled + its_bytes
        left -= its_bytes
    return buckets
