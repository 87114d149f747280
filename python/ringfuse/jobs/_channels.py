"""Gives a host its share of an input channel: as files, as links, or through named pipes."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import json
import os
import random
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._storage.disk import CHUNK_BYTES
from .._storage.store import Store, checked_uri, inside, is_local, join

_RECORDIO_MAGIC = 0xCED7230A
_LONGEST_RECORD = (1 << 29) - 1


def files_of(channel: Mapping[str, Any], store: Store) -> dict[str, str]:
    """The URI of each name, in the channel's order."""
    source = channel["DataSource"]["S3DataSource"]
    uri = source["S3Uri"]
    listed = source.get("S3DataType") == "ManifestFile"
    if not (files := _read_manifest(uri, store) if listed else store.select(uri)):
        raise ValueError(f"the channel {channel['ChannelName']} has no files at {uri}")
    return files


def _read_manifest(uri: str, store: Store) -> dict[str, str]:
    try:
        head, *names = json.loads(store.read_at_once(uri))
        prefix = checked_uri(head["prefix"], Path(uri).parent)
        # S3's prefix may end within a name.
        return {name: join(prefix, name) if is_local(prefix) else prefix + name for name in names}
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f'the manifest {uri} must be JSON like [{{"prefix": "s3://bucket/data/"}}, "a.csv"]: '
            f"{error}"
        ) from None


def share_of(
    channel: Mapping[str, Any], files: dict[str, str], index: int, hosts: int, epoch: int = 0
) -> dict[str, str]:
    names = list(files)
    if "ShuffleConfig" in channel:
        random.Random(channel["ShuffleConfig"]["Seed"] + epoch).shuffle(names)
    if channel["DataSource"]["S3DataSource"].get("S3DataDistributionType") == "ShardedByS3Key":
        names = names[index::hosts]
    return {name: files[name] for name in names}


def link(files: dict[str, str], folder: Path, view: Path) -> None:
    """The links lead through `view`, which shows the whole machine read-only."""
    folder.mkdir()
    for name, target in files.items():
        path = inside(folder, name)
        if not os.path.isfile(target):  # A manifest may name anything.
            raise ValueError(f"the channel {folder.name} lists {target}, which is no file")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(f"{view}{os.path.realpath(target)}")


class Pipes:
    """A pipe for each epoch, NAME_0 and so on, which streams the host's files one after another."""

    def __init__(
        self, channel: Mapping[str, Any], files: dict[str, str], store: Store, stem: Path
    ) -> None:
        self._channel = channel
        self._files = files
        self._store = store
        self._stem = stem
        os.mkfifo(f"{stem}_0")

    def feed(self, index: int, hosts: int) -> None:
        for epoch in itertools.count():
            os.mkfifo(f"{self._stem}_{epoch + 1}")
            # It is left open after a failure, lest the script take that for the end of the data.
            pipe = open(os.open(f"{self._stem}_{epoch}", os.O_WRONLY), "wb", closefd=False)  # noqa: SIM115
            descriptor = pipe.fileno()
            with contextlib.suppress(BrokenPipeError), pipe:  # A script may leave an epoch early.
                for uri in share_of(self._channel, self._files, index, hosts, epoch).values():
                    pipe.writelines(self._content_of(uri))
            os.close(descriptor)

    def _content_of(self, uri: str) -> Iterator[bytes]:
        chunks = self._store.read(uri)
        if self._channel.get("CompressionType") == "Gzip":
            unzipped = gzip.GzipFile(fileobj=io.BytesIO(b"".join(chunks)))
            chunks = iter(lambda: unzipped.read(CHUNK_BYTES), b"")
        if self._channel.get("RecordWrapperType") != "RecordIO":
            return chunks
        if len(record := b"".join(chunks)) > _LONGEST_RECORD:
            raise ValueError(f"{uri} is too long for a RecordIO record")
        head = struct.pack("<II", _RECORDIO_MAGIC, len(record))
        return iter([head, record, bytes(-len(record) % 4)])
