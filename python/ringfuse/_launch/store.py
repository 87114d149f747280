"""The keys and values of `torch.distributed`'s store, which so needs no port. Values are in hex.

`torch/_distributed/stores.py` is the client. Nothing here waits: it asks again.
"""

from __future__ import annotations

import collections
from typing import Any


class KeyValueStores:
    """Each time that the ranks start torch.distributed anew, they get an empty one."""

    def __init__(self) -> None:
        self._opened: collections.Counter[int] = collections.Counter()  # By rank.
        self._stores: dict[int, dict[str, str]] = collections.defaultdict(dict)

    def open(self, rank: int) -> int:
        self._opened[rank] += 1
        return self._opened[rank]

    def answer(self, number: int, call: str, key: str, *arguments: Any) -> object:
        values = self._stores[number]
        if call == "count":
            return len(values)
        if call == "delete":
            return values.pop(key, None) is not None
        if call == "add":  # As in torch's, the number is kept as text.
            held = bytes.fromhex(values.get(key, "30"))
            if not held.removeprefix(b"-").isdigit():
                return None
            total = int(held) + int(arguments[0])
            values[key] = str(total).encode().hex()
            return total
        if call == "set":
            values[key] = arguments[0]
        elif call == "compare and set":
            expected, desired = arguments
            if values.get(key, "") == expected:
                values[key] = desired
            return values.get(key, expected)
        return values.get(key)
