"""Merges the hosts' models, and their other output, and stores each."""

from __future__ import annotations

import gzip
import stat
from pathlib import Path

from .._launch.calls import ChannelLost
from .._storage.disk import chunks_of
from .._storage.store import Store, StoreError
from ._archives import END
from ._errors import NameInUse
from ._log import Log
from ._name_claim import NameClaim
from ._pool import HostPool
from ._request import OUTPUT_FOLDERS, Request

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
    archives = {}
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
        if request.compresses:
            archives[name] = _pack(pool, folder, shares, job / f"{name}.tar.gz")
        else:
            claim.ensure()
            _upload_plain(pool, folder, shares, request.output_uri(name))
    for name, (path, mode) in archives.items():
        try:
            claim.ensure()
            Store().write(request.output_uri(name), chunks_of(path), mode)
        except (OSError, ImportError, NameInUse) as error:
            kept = " and ".join(str(path) for path, _ in archives.values())
            raise StoreError(f"the outputs are in {kept}; {error}") from None
    for path, _ in archives.values():
        path.unlink()
    return whole


def _pack(
    pool: HostPool, folder: str, shares: dict[str, list[str]], path: Path
) -> tuple[Path, int]:
    """Also returns the archive's mode, which lets nobody read it who could not read a member."""
    with gzip.open(path, "wb", _COMPRESSION_LEVEL) as archive:
        for host, names in shares.items():
            pool[host].pack(folder, names, each=archive.write)
        archive.write(END)
    mode = stat.S_IMODE(path.stat().st_mode)
    for host, names in shares.items():
        mode &= pool[host].common_mode(folder, names)
    return path, mode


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
