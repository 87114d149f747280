"""Merges the hosts' models, and their other output, and stores each."""

from __future__ import annotations

import gzip
from pathlib import Path

from .._storage.store import Store, StoreError, chunks_of
from ._archives import END
from ._crew import Crew
from ._log import Log
from ._request import OUTPUT_FOLDERS, Request

_COMPRESSION_LEVEL = 1  # Weights hardly shrink at any level.


def store_outputs(request: Request, crew: Crew, job: Path, log: Log) -> dict[str, list[str]]:
    """Returns each host's folders that are now whole in the store."""
    whole: dict[str, list[str]] = {host: [] for host in crew.names}
    archives = {}
    for name, folder in OUTPUT_FOLDERS.items():
        shares, clashes = _divide(crew, folder)
        for host in crew.names:
            if host not in clashes:
                whole[host].append(folder)
            else:
                log.say(
                    f"Warning: an earlier host also wrote {folder}/{clashes[host]}, which is "
                    f"stored. {host} keeps its own in {job}/hosts/{host}/ml/{folder}"
                )
        if request.compresses:
            archives[name] = job / f"{name}.tar.gz"
            with gzip.open(archives[name], "wb", _COMPRESSION_LEVEL) as archive:
                for host, names in shares.items():
                    crew[host].pack(folder, names, each=archive.write)
                archive.write(END)
        else:
            _upload_plain(crew, folder, shares, request.output_uri(name))
    for name, path in archives.items():
        try:
            Store().write(request.output_uri(name), chunks_of(path))
        except (OSError, ImportError) as error:
            kept = " and ".join(map(str, archives.values()))
            raise StoreError(f"the outputs are in {kept}; {error}") from None
    for path in archives.values():
        path.unlink()
    return whole


def _upload_plain(crew: Crew, folder: str, shares: dict[str, list[str]], uri: str) -> None:
    crew.on_each(lambda host, steward: steward.upload(folder, shares[host], uri))


def _divide(crew: Crew, folder: str) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The names that each host contributes, and for some hosts a name that was taken."""
    taken: dict[str, bool] = {}
    shares, clashes = {}, {}
    for host, entries in crew.on_each(lambda _, steward: steward.names_in(folder)).items():
        lost = [name for name in entries if name in taken and not (taken[name] and entries[name])]
        below_lost = tuple(f"{name}/" for name in lost if entries[name])
        shares[host] = [n for n in entries if n not in taken and not n.startswith(below_lost)]
        taken.update({name: entries[name] for name in shares[host]})
        if lost:
            clashes[host] = lost[0]
    return shares, clashes
