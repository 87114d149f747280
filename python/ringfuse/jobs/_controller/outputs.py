"""Merges the hosts' models, and their other output, and stores each."""

from __future__ import annotations

import functools
import gzip
import operator
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from ..._job_store.request import OUTPUT_FOLDERS, Request
from ..._launch.calls import ChannelLost
from ..._storage.disk import CHUNK_BYTES
from ..._storage.store import Store
from .._archives import END
from .log import Log
from .name_claim import NameClaim
from .pool import HostPool

_COMPRESSION_LEVEL = 1  # Weights hardly shrink at any level.


def store_outputs(
    request: Request, pool: HostPool, claim: NameClaim, job: Path, log: Log
) -> dict[str, list[str]]:
    """Those of the hosts that are left. Returns each one's folders that are whole in the store."""
    while hosts := pool.live_names():
        try:
            return _store(request, pool, hosts, claim, job, log)
        except ChannelLost:
            continue
    return {}


def _store(
    request: Request, pool: HostPool, hosts: list[str], claim: NameClaim, job: Path, log: Log
) -> dict[str, list[str]]:
    whole: dict[str, list[str]] = {host: [] for host in hosts}
    for name, folder in OUTPUT_FOLDERS.items():
        shares, clashes = _divide(pool, folder)
        for host in shares:
            if host not in clashes:
                whole[host].append(folder)
            else:
                log.say(
                    f"Warning: an earlier host also wrote {folder}/{clashes[host]}, which is "
                    f"stored. {host} keeps its own in {job}/hosts/{host}/ml/{folder}"
                )
        if not shares:
            raise ChannelLost
        claim.ensure()
        if request.compresses:
            _upload_archive(pool, folder, shares, request.output_uri(name))
        else:
            _upload_plain(pool, folder, shares, request.output_uri(name))
    return whole


def _upload_archive(pool: HostPool, folder: str, shares: dict[str, list[str]], uri: str) -> None:
    """It goes straight to the store, and so needs no room on this machine's disk."""

    def pack(pipe: BinaryIO) -> None:
        with pipe, gzip.open(pipe, "wb", _COMPRESSION_LEVEL) as archive:
            for host, names in shares.items():
                pool[host].pack(folder, names, each=archive.write)
            archive.write(END)

    def chunks(pipe: BinaryIO) -> Iterator[bytes]:
        yield from iter(lambda: pipe.read(CHUNK_BYTES), b"")
        packing.result()

    # Nobody may read it who could not read one of its files.
    mode = functools.reduce(
        operator.and_, (pool[k].common_mode(folder, v) for k, v in shares.items())
    )
    reading, writing = os.pipe()
    with ThreadPoolExecutor(1) as thread, open(reading, "rb") as pipe:
        packing = thread.submit(pack, open(writing, "wb"))  # noqa: SIM115 - `pack` closes it
        try:
            Store().write(uri, chunks(pipe), None if mode == 0o777 else mode & 0o644)
        except OSError:
            if packing.done() and isinstance(packing.exception(), ChannelLost):
                raise ChannelLost from None
            raise


def _upload_plain(pool: HostPool, folder: str, shares: dict[str, list[str]], uri: str) -> None:
    pool.on_each(lambda name, host: host.upload(folder, shares[name], uri))


def _divide(pool: HostPool, folder: str) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The names that each host contributes, and for some hosts a name that was taken."""
    taken: dict[str, bool] = {}
    shares, clashes = {}, {}
    for host, entries in pool.on_each(lambda _, host: host.names_in(folder)).items():
        lost = [name for name in entries if name in taken and not (taken[name] and entries[name])]
        below_lost = tuple(f"{name}/" for name in lost if entries[name])
        shares[host] = [n for n in entries if n not in taken and not n.startswith(below_lost)]
        taken.update({name: entries[name] for name in shares[host]})
        if lost:
            clashes[host] = lost[0]
    return shares, clashes
