"""What stands in for the store that torch would have rank 0 serve, to anyone, on a TCP port."""

from __future__ import annotations

import functools
import time
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ..._launch.rank_client import ask

_LONGEST_PAUSE_SECONDS = 0.2
_kept: list[Store] = []  # torch does not keep a store's Python half alive.


def _hex(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else value).hex()


class _LaunchersStore(Store):
    """Its keys are with `ringfuse run`, whose channel admits only the job's ranks."""

    timeout: timedelta  # torch's property, which its stubs lack.

    def __init__(self) -> None:
        super().__init__()
        self._number = ask("open store")

    def _ask(self, call: str, key: str = "", *values: str) -> Any:
        return ask("store", [self._number, call, key, *values])

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _hex(value))

    def get(self, key: str) -> bytes:
        return self._await(key, time.monotonic() + self.timeout.total_seconds())

    def _await(self, key: str, deadline: float) -> bytes:
        began = time.monotonic()
        while (value := self._ask("get", key)) is None:
            if (now := time.monotonic()) > deadline:
                error = getattr(dist, "DistStoreError", RuntimeError)
                raise error(f"wait timeout: no rank has set the key {key!r} in the store")
            time.sleep(min(0.001 + (now - began) / 8, _LONGEST_PAUSE_SECONDS))
        return bytes.fromhex(value)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout or self.timeout).total_seconds()
        for key in keys:
            self._await(key, deadline)

    def check(self, keys: list[str]) -> bool:
        return all(self._ask("get", key) is not None for key in keys)

    def add(self, key: str, amount: int) -> int:
        if (total := self._ask("add", key, str(amount))) is None:
            raise ValueError(f"cannot add to the key {key!r}, whose value is no number")
        return int(total)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return bytes.fromhex(self._ask("compare and set", key, _hex(expected), _hex(desired)))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key))

    def num_keys(self) -> int:
        return int(self._ask("count"))

    def clone(self) -> Store:
        return self

    # The names that torch's C++ looks for.
    deleteKey, getNumKeys = delete_key, num_keys


def launchers_store() -> Store:
    _kept.append(_LaunchersStore())
    return _kept[-1]


class _AbsentStore(Store):
    """Under mpirun. torch wants a store, but Ringfuse needs none."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "this needs torch.distributed's store: set MASTER_ADDR and MASTER_PORT on every rank"
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


@functools.cache
def absent_store() -> Store:
    return _AbsentStore()
