"""One worker's files of a run, which it only ever appends to."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from ..._base.documents import FORMAT_VERSION
from ..._storage.store import Store
from .._format import EVENTS_HEADER, Field, header_file, segment_file

# S3 cannot append, so a file that grows is sent whole each time. These keep that cheap.
_INDEX_BYTES = 1 << 20
_EVENTS_BYTES = 8 << 20


class WorkerFiles:
    def __init__(self, folder: str, header: dict[str, Any]) -> None:
        self._folder, self._rank = folder, header["rank"]
        self._attempt = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        self._numbers = {"index": -1, "events": -1}
        self._layouts: dict[str, list[Field]] = {}
        self._events: BinaryIO | None = None
        self._index = self._next("index")
        self.add_line({"version": FORMAT_VERSION})
        whole = {"version": FORMAT_VERSION, "attempt": self._attempt, **header}
        Store().write(f"{folder}/{header_file(self._rank)}", [json.dumps(whole).encode()])

    def add_line(self, line: dict[str, Any]) -> None:
        self._index.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        if self._index.tell() > _INDEX_BYTES:
            self._index.write(b'{"next":true}\n')
            self._index.close()
            self._index = self._next("index")
            self.add_line({"version": FORMAT_VERSION})

    def add_step(self, line: dict[str, Any], layout: list[Field], parts: Iterable[Any]) -> None:
        if self._events is None or self._events.tell() > _EVENTS_BYTES:
            if self._events:
                self._events.close()
            self._events = self._next("events")
            self._events.write(EVENTS_HEADER)
        line["at"] = self._numbers["events"], self._events.tell()
        self._events.writelines(parts)
        if self._layouts.get(line["mode"]) != layout:
            line["tensors"] = self._layouts[line["mode"]] = layout
        self.add_line(line)

    def flush(self) -> None:
        for file in filter(None, (self._events, self._index)):
            file.flush()

    def close(self) -> None:
        try:
            if self._events:
                self._events.close()
        finally:
            self._index.close()

    def _next(self, kind: str) -> BinaryIO:
        self._numbers[kind] += 1
        path = Path(
            self._folder, segment_file(kind, self._rank, self._attempt, self._numbers[kind])
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("xb")
