"""Tar archives: made in pieces that several hosts contribute, and unpacked within their folder."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._storage.disk import chunks_of, effective_mode
from .._storage.store import inside

END = bytes(2 * tarfile.BLOCKSIZE)


def names_in(folder: Path) -> dict[str, bool]:
    """Whether each entry is a folder. A link counts as itself."""
    paths = (Path(at, name) for at, folders, files in os.walk(folder) for name in folders + files)
    return {
        str(path.relative_to(folder)): path.is_dir() and not path.is_symlink()
        for path in sorted(paths)
    }


def make_links_relative(folder: Path, base: Path, seen_at: str) -> None:
    """A link into `seen_at` leads into `base` only within the namespace that made it."""
    for path in (folder, *(folder / name for name in names_in(folder))):
        if path.is_symlink() and (target := path.readlink()).is_relative_to(seen_at):
            relative = os.path.relpath(
                base.resolve() / target.relative_to(seen_at), path.parent.resolve()
            )
            with contextlib.suppress(PermissionError):  # The script made its folder read-only.
                path.unlink()
                path.symlink_to(relative)


def members(folder: Path, names: Iterable[str]) -> Iterator[bytes]:
    """Part of an archive. Such parts, followed by `END`, make a whole one."""
    describer = tarfile.TarFile(fileobj=io.BytesIO(), mode="w")
    for name in names:
        path = folder / name
        if path.is_symlink() and path.is_file() and folder.resolve() not in path.resolve().parents:
            path = path.resolve()  # The link would lead nowhere once it is unpacked.
        if (info := describer.gettarinfo(path, name)) is None:  # A socket.
            continue
        yield info.tobuf()
        if info.isreg():
            yield from chunks_of(path)
            yield bytes(-info.size % tarfile.BLOCKSIZE)


def common_mode(folder: Path, names: Iterable[str]) -> int:
    """All rights for the owner, and for the others only if they may read every one of the files."""
    mode = 0o777
    for name in names:
        if (folder / name).is_file():
            allowed = effective_mode(folder / name, name)
            for may_read, rights in (stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO):
                mode &= ~0 if allowed & may_read else ~rights
    return mode


def unpack(archive: Path, folder: Path) -> None:
    """Not by `extractall`, whose safe filter Debian 12's Python lacks."""
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                _extract(tar, member, folder)
    except (tarfile.TarError, EOFError, KeyError, zlib.error) as error:
        raise ValueError(f"{archive.name} is no intact tar archive: {error}") from None
    for name in names_in(folder):  # A later link can change where an earlier one leads.
        inside(folder, name)


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    path = inside(folder, member.name)
    (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if member.issym():
        path.unlink(missing_ok=True)
        path.symlink_to(member.linkname)
    elif source := tar.extractfile(member):  # For a hard link, the member that it names.
        with source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        path.chmod(member.mode & 0o755 | 0o600)
